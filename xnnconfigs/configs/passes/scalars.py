"""Python numbers beside tensors keep their precision."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.graph import behind
from xnnconfigs.core.dtypes import FLOATS

aten = torch.ops.aten
_SEE_THE_SIGN = (
    aten.div,
    aten.reciprocal,
    aten.atan2,
    aten.rsqrt,
    aten.pow,
    aten.copysign,
    aten.signbit,
)
_BINARY = (aten.add, aten.sub, aten.mul, aten.div)


@rewrite(*(packet.Tensor for packet in _BINARY), aten.reciprocal.default, phase="legalize")
def scalar_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Keeps a number from becoming a `scalar_tensor` or a lifted constant that cuts the delegate.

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
    if _clears_a_sign(node):  # A lowering would leave out the literal.
        args[1] = graph.constant(torch.zeros((), dtype=dtype))
    elif type(args[-1]) in (int, float) and isinstance(args[0], Node) and not quantized:
        target = target.overloadpacket.Scalar
    if target is fx.op(node) and args == list(node.args):
        return None
    return graph.call(target, *args, **node.kwargs)


def _clears_a_sign(node: Node) -> bool:
    """-0.0 + 0.0 is 0.0, which a division or an angle tells apart."""
    zero = {aten.add.Tensor: ("0", "0.0"), aten.sub.Tensor: ("-0.0",)}.get(fx.op(node), ())
    if node.kwargs or repr(node.args[-1]) not in zero:
        return False
    readers = behind(node, lambda n: n.users if n is node or fx.moves_data(n) else ())
    return any(getattr(fx.op(n), "overloadpacket", None) in _SEE_THE_SIGN for n in readers)


# Cases.


@scalar_folding.cases
def _scalar_folding() -> Iterator[Case]:
    yield Case(lambda x: (x * 0.25 + 2) / 3, randn(2, 3, 4, 5), nodes={"Multiply": 1, "Div": 1})
    yield Case(lambda n: n.reciprocal(), torch.arange(1, 5))
