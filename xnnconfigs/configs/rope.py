"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import GraphEditor, fx, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten


@rewrite(aten.add.Tensor, requires=["reduce"])
def rope(graph: GraphEditor, node: Node) -> Node | None:
    """`x * cos + rotate_half(x) * sin` becomes one product with a shared table, and one mean.

    With two dynamic axes, or in float16, it is lowered as it is spelled.
    """
    terms: list[Any] = [
        term.args for term in node.all_input_nodes if fx.op(term) is aten.mul.Tensor
    ]
    if len(terms) != 2 or node.kwargs or fx.dtype(node) != torch.float32:
        return None
    shape = fx.shape(node)
    if not 0 < len(shape) <= 4 or sum(map(fx.is_dynamic, shape)) > 1 or fx.data_sizes(node):
        return None
    for plain, turned in (terms, terms[::-1]):
        for x, cos, rotated, sin in (
            (*a, *b) for a in (plain, plain[::-1]) for b in (turned, turned[::-1])
        ):
            tables = [t for t in (cos, sin) if isinstance(t, Node) and fx.dtype(t) == torch.float32]
            if len(tables) < 2 or not _is_rotation_of(rotated, x) or fx.shape(rotated) != shape:
                continue
            if (
                fx.shape(tables[0]) == fx.shape(tables[1])
                and fx.shape(tables[0])[-1:] == shape[-1:]
            ):
                return _rotate(graph, x, *tables)
    return None


def _is_rotation_of(node: Any, x: Any) -> bool:
    """Whether the node is cat([-x[..., half:], x[..., :half]], -1)."""
    if (
        fx.op(node) is not aten.cat.default
        or not isinstance(x, Node)
        or fx.shape(node) != fx.shape(x)
    ):
        return False
    (parts, dim), (*rows, width) = fx.arguments(node).values(), fx.shape(x)
    if len(parts) != 2 or dim not in (-1, len(rows)) or fx.op(parts[0]) is not aten.neg.default:
        return False

    def is_half(part: Node, start: int) -> bool:
        if fx.op(part) is not aten.slice.Tensor or fx.shape(part) != (*rows, width // 2):
            return False
        source, _, first, _, step = fx.arguments(part).values()
        return source is x and (first or 0) == start and step == 1

    return (
        not fx.is_dynamic(width) and is_half(parts[0].args[0], width // 2) and is_half(parts[1], 0)
    )


def _rotate(graph: GraphEditor, x: Any, cos: Node, sin: Node) -> Node:
    call, half = graph.call, fx.shape(x)[-1] // 2

    def reshaped(node: Node, dropped: int, *sizes: int) -> Node:
        rows = [-1 if fx.is_dynamic(n) else n for n in fx.shape(node)[:-dropped]]
        return call(aten.reshape.default, node, [*rows, *sizes])

    (cos0, cos1), (sin0, sin1) = (
        [call(aten.slice.Tensor, table, -1, start, start + half) for start in (0, half)]
        for table in (cos, sin)
    )
    # Entry [i, j] is what half i of x adds to half j of the result, doubled to undo the mean.
    entries = call(aten.cat.default, [cos0, sin1, call(aten.neg.default, sin0), cos1], -1)
    table = reshaped(call(aten.mul.Scalar, entries, 2), 1, 2, 2, half)
    terms = call(aten.mul.Tensor, reshaped(x, 1, 2, 1, half), table)
    return call(aten.mean.dim, reshaped(terms, 3, 2, 2 * half), [-2])


@rope.cases
def _rope() -> Iterator[Case]:
    def rotary(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x.transpose(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    length = Dim("length", min=1, max=9)
    first, *more = ((randn(2, n, 3, 8), randn(n, 8)) for n in (5, 1, 9))
    yield Case(rotary, first, more=more, dynamic=[{1: length}, {0: length}])
