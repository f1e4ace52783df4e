"""What an op does to the axes of its operands."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis import masks

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
RESHAPES = (
    *(aten.reshape.default, aten.unsqueeze.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
PERMUTES = (
    *(aten.permute.default, aten.transpose.int),
    *(aten.t.default, aten.mT.default, aten.numpy_T.default),
)
_ELEMENTWISE = (
    *(aten._to_copy.default, aten.alias.default, aten.clone.default),
    *(*masks.AND, *masks.OR, *masks.CHOICES),
    *(decomposed.dequantize_per_token.default, decomposed.dequantize_per_tensor.default),
)
_ALONG_ONE_AXIS = (
    *(aten.slice.Tensor, aten.cat.default, aten.repeat_interleave.self_int, aten.select.int),
    aten.stack.default,
)


def permutation(node: Node) -> tuple[int, ...] | None:
    """The permutation that a node applies, if it is one."""
    rank = len(fx.shape(node))
    if fx.op(node) is aten.permute.default:
        return tuple(dim % rank for dim in fx.arguments(node)["dims"])
    if fx.op(node) in (aten.mT.default, aten.t.default, aten.numpy_T.default) and rank == 2:
        return (1, 0)
    if fx.op(node) is aten.mT.default and rank > 2:
        return (*range(rank - 2), rank - 1, rank - 2)
    if fx.op(node) is not aten.transpose.int or not rank:
        return None
    _, first, second = fx.arguments(node).values()
    swap = {first % rank: second % rank, second % rank: first % rank}
    return tuple(swap.get(dim, dim) for dim in range(rank))


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result depends on the same element of each operand alone."""
    return fx.op(node) in _ELEMENTWISE or (
        fx.is_pure(node) and torch.Tag.pointwise in fx.op(node).tags
    )


def has_axis(node: Node, axis: int) -> bool:
    """Whether it has the axis, which counts from the end, and is not broadcast along it."""
    return bool(fx.dtype(node)) and len(fx.shape(node)) >= -axis and fx.shape(node)[axis] != 1


def sources_of_axis(node: Node, axis: int) -> dict[Node, int] | None:
    """The operands that an axis comes from, index for index, and where they have it.

    None if it starts here. Axes count from the end.
    """
    op, shape = fx.op(node), fx.shape(node)
    tensors = [n for n in node.all_input_nodes if fx.dtype(n)]
    if not tensors or not fx.is_pure(node):
        return None
    first, rank = tensors[0], len(shape)
    if is_elementwise(node) or op is aten.expand.default:
        return {n: axis for n in tensors if has_axis(n, axis)}
    if order := permutation(node):
        return {first: order[axis] - rank}
    if op in RESHAPES:
        old, inner = fx.shape(first), math.prod(shape[axis:][1:])
        found = (d for d in range(-len(old), 0) if math.prod(old[d:][1:]) == inner)
        along = next((d for d in found if old[d] == shape[axis]), None)
        return None if along is None else {first: along}
    if op is aten.embedding.default and axis < -1:
        return {fx.arguments(node)["indices"]: axis + 1}
    named = match.call(node, *_ALONG_ONE_AXIS)
    if not named or named["dim"] is None:
        return None
    if op is aten.select.int:
        dim = named["dim"] % (rank + 1) - rank - 1
        return {first: axis if axis > dim else axis - 1}
    dim = named["dim"] % rank - rank
    if op is aten.stack.default and dim != axis:
        return dict.fromkeys(tensors, axis if axis > dim else axis + 1)
    alike = all(len(fx.shape(n)) == rank for n in tensors)
    return dict.fromkeys(tensors, axis) if dim != axis and alike else None


def before_reshapes(node: Node) -> Node:
    """The tensor whose elements it holds, in the same order."""
    while fx.op(node) in (*RESHAPES, aten.clone.default):
        node = node.all_input_nodes[0]
    return node


def reshaped_from(node: Node, shape: Sequence[object]) -> Node | None:
    """The tensor of that shape which was reshaped into this one, if there is one."""
    while fx.shape(node) != tuple(shape):
        if fx.op(node) not in (*RESHAPES, aten.clone.default):
            return None
        node = node.all_input_nodes[0]
    return node
