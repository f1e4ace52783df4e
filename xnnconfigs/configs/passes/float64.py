"""Arithmetic in float64, which runs on the fallback kernels."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite

aten = torch.ops.aten
_BINARY = (aten.add, aten.sub, aten.rsub, aten.mul, aten.div)
# The ops that take a number as their second operand, and their forms that take a tensor there.
_WITH_TENSOR = {
    **{op: packet.Tensor for packet in _BINARY for op in (packet.Tensor, packet.Scalar)},
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), aten.div.Tensor_mode),
    aten.floor_divide.default: aten.floor_divide.default,
}


@rewrite(*_WITH_TENSOR, phase="legalize")
def exact_numbers(graph: GraphEditor, node: Node) -> Node | None:
    """Keeps all digits of a number beside a float64 tensor. ExecuTorch would cut it to float32.

    x * 0.1  ->  x * tensor(0.1, dtype=float64)
    """
    named = fx.arguments(node)
    x, number = named.pop("self"), named.pop("other")
    if not isinstance(x, Node) or fx.dtype(x) != torch.float64 or not isinstance(number, float):
        return None
    exact = graph.constant(torch.tensor(number, dtype=torch.float64))
    return graph.call(_WITH_TENSOR[fx.op(node)], x, exact, **named)


# Cases.


@exact_numbers.cases
def _timestamps() -> Iterator[Case]:
    start = 1700000001.0

    def seconds(t: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
        spans = [t - start, start - t, t + -start, t * 0.1 - start / 10, t / 0.1 - start * 10]
        floors = [t // 0.1 - start * 10, t.div(0.1, rounding_mode="trunc") - start * 10]
        return [*spans, *floors, (x * 0.1).sin()]

    times = torch.tensor([0.25, 2.55], dtype=torch.float64) + start
    yield Case(seconds, (times, torch.randn(2)), may_stay=None, traps=False)
