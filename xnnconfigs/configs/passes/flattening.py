"""Reshapes around a linear that only flatten its rows."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.layers import linear_of
from xnnconfigs.configs.samples import batch_and_length

aten = torch.ops.aten


@rewrite(aten.reshape.default, phase="expose")
def flattened_linear(graph: GraphEditor, node: Node) -> Node | None:
    """Drops a flattening before a linear if the model undoes it right afterwards.

    linear(x.reshape(-1, n)).reshape(b, t, m)  ->  linear(x)
    """
    matmul = node.all_input_nodes[0]
    is_linear = fx.op(matmul) in (aten.linear.default, aten.addmm.default)
    linear = linear_of(matmul) if is_linear else None
    if not linear:
        return None
    flat, bias, weight = linear.x, linear.bias, linear.weight
    if fx.op(flat) is not aten.reshape.default or len(matmul.users) > 1:
        return None
    x, rows, outputs = flat.all_input_nodes[0], fx.shape(node)[:-1], fx.shape(matmul)[-1:]
    if fx.shape(x) != (*rows, fx.shape(flat)[-1]) or fx.shape(node)[-1:] != outputs:
        return None
    if bias and fx.shape(bias) != outputs:
        return None
    if not linear.has_outputs_first:
        weight = graph.call(aten.t.default, weight)
    return graph.call(aten.linear.default, x, weight, bias)


# Cases.


@flattened_linear.cases
def _flattened_linear() -> Iterator[Case]:
    weight, bias = randn(5, 7), randn(7)

    def flattened(x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(bias, x.view(-1, 5), weight).view(*x.shape[:2], 7).sin()

    yield Case(flattened, nodes={"StaticReshape": 0}, **batch_and_length(5, from_zero=True))
