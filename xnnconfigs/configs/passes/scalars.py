"""Python numbers beside tensors keep their precision."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.core.dtypes import FLOATS

aten = torch.ops.aten
_BINARY = (aten.add, aten.sub, aten.mul, aten.div)


@rewrite(*(packet.Tensor for packet in _BINARY), aten.reciprocal.default, phase="legalize")
def scalar_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Keeps a number operand a literal, at full precision, and casts integer operands first.

    aten.mul.Tensor(x, 0.5)  ->  aten.mul.Scalar(x, 0.5)
    """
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


@scalar_folding.cases
def _scalar_folding() -> Iterator[Case]:
    yield Case(lambda x: (x * 0.25 + 2) / 3, randn(2, 3, 4, 5), nodes={"Multiply": 1, "Div": 1})
    yield Case(lambda n: n.reciprocal(), torch.arange(1, 5))
