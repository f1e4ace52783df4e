"""What an op does to the axes of its operands."""

import torch
from torch.fx import Node

from xnnconfigs import fx

aten = torch.ops.aten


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
