"""Numbers, and tensors filled with one, as static values inside the delegate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, fx, lowering, rewrite
from xnnconfigs.configs.dtypes import FLOATS

aten = torch.ops.aten
_BINARY = (aten.add, aten.sub, aten.mul, aten.div)


@lowering(aten.scalar_tensor.default, aten.full.default, aten.full_like.default, keeps_half=True)
def fill(b: Builder, *args: Any, dtype: torch.dtype | None = None, **layout: object) -> Value:
    """scalar_tensor, full and full_like. A number that wraps a dynamic size stays outside."""
    like = () if b.op is aten.scalar_tensor.default else args[0]
    number = args[-1]
    b.fixed(number, "value")
    if isinstance(like, Value) and any(map(fx.is_dynamic, like.shape)):
        return b.full_like(like, number)
    return b.expand(b.constant(number), like.shape if isinstance(like, Value) else like)


@rewrite(*(packet.Tensor for packet in _BINARY), aten.reciprocal.default)
def scalar_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Keeps a number operand a literal, at full precision, and casts integer operands first."""
    dtype = fx.dtype(node)
    if dtype not in FLOATS:
        return None
    target, args = fx.op(node), list(node.args)
    for index, operand in enumerate(args):
        given = fx.dtype(operand) if isinstance(operand, Node) else None
        if given and not given.is_floating_point and dtype == torch.float32:
            args[index] = graph.call(aten._to_copy.default, operand, dtype=dtype)
    quantized = any(map(fx.is_quantization, node.all_input_nodes))
    if type(args[-1]) in (int, float) and isinstance(args[0], Node) and not quantized:
        target = target.overloadpacket.Scalar
    if target is fx.op(node) and args == list(node.args):
        return None
    return graph.call(target, *args, **node.kwargs)


# Cases.


@fill.cases
def _fill() -> Iterator[Case]:
    rows: dict[str, Any] = {"more": [randn(7, 4), randn(1, 4)], "dynamic": {0: Dim("rows", max=9)}}
    yield Case(lambda x: x + torch.full_like(x, 0.5), randn(3, 4), extreme=True, **rows)
    yield Case(lambda x: x * torch.full((128, 128), 2.0), randn(128, 128))
    yield Case(
        lambda x: x * torch.scalar_tensor(x.shape[0]), randn(3, 4), refused="run time", **rows
    )


@scalar_folding.cases
def _scalar_folding() -> Iterator[Case]:
    yield Case(lambda x: (x * 0.25 + 2) / 3, randn(2, 3, 4, 5), nodes={"Multiply": 1, "Div": 1})
    yield Case(lambda n: n.reciprocal(), torch.arange(1, 5))
