"""A matmul as matmul, bmm, baddbmm or einsum writes it."""

import string
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.analysis.graph import Editor

aten = torch.ops.aten
_PLAIN = (aten.matmul.default, aten.bmm.default, aten.mm.default)
ENDINGS = (*_PLAIN, aten.einsum.default)


@dataclass(frozen=True)
class Matmul:
    """`left @ right`, once each side is in the order of its axes. None keeps the order."""

    left: Node
    right: Node
    left_axes: list[int] | None = None
    right_axes: list[int] | None = None
    result_axes: list[int] | None = None  # Applied to the matmul.


def operands(node: Node) -> Matmul | None:
    if fx.op(node) in _PLAIN:
        left, right = fx.arguments(node).values()
        return Matmul(left, right) if min(len(fx.shape(left)), len(fx.shape(right))) > 1 else None
    if named := match.call(node, aten.baddbmm.default):
        return Matmul(named["batch1"], named["batch2"])
    named = match.call(node, aten.einsum.default)
    if not named or len(named["tensors"]) != 2 or "->" not in named["equation"]:
        return None
    return _einsum(node, named["equation"], *named["tensors"])


def _einsum(node: Node, equation: str, left: Node, right: Node) -> Matmul | None:
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    first, second, result = (
        letters.replace("...", spare[: len(fx.shape(tensor)) - len(letters) + 3])
        for letters, tensor in zip(terms, (left, right, node), strict=True)
    )
    batch = [letter for letter in first if letter in second and letter in result]
    rows, columns = set(first) - set(second), set(second) - set(first)
    depth = set(first) - set(result)
    once = all(len(set(letters)) == len(letters) == len(batch) + 2 for letters in (first, second))
    if not once or not len(rows) == len(columns) == len(depth) == 1:
        return None
    order = [*batch, *rows, *columns]
    if sorted(order) != sorted(result):
        return None
    left_axes = [first.index(letter) for letter in (*batch, *rows, *depth)]
    right_axes = [second.index(letter) for letter in (*batch, *depth, *columns)]
    if fx.shape(left)[left_axes[-1]] != fx.shape(right)[right_axes[-2]]:
        return None  # einsum would broadcast.
    return Matmul(left, right, left_axes, right_axes, [order.index(n) for n in result])


def is_plain(order: list[int] | None) -> bool:
    return order is None or order == sorted(order)


def permuted(graph: Editor, x: Node, order: list[int] | None) -> Node:
    return x if is_plain(order) else graph.call(aten.permute.default, x, order)


def transposed(graph: Editor, x: Node) -> Node:
    """`x.mT`, which undoes the model's own transpose if there is one."""
    x, rank = fx.skip_copies(x), len(fx.shape(x))
    if permutation(x) == (*range(rank - 2), rank - 1, rank - 2):
        return x.all_input_nodes[0]
    return graph.call(aten.transpose.int, x, -1, -2)
