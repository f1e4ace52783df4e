"""Writes at a boolean mask, and index_fill."""

from collections.abc import Iterator

import torch
from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.masks import MaskIndex, mask_index_of
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten


@rewrite(aten.index_put.default, phase="decompose")
def masked_write(graph: GraphEditor, node: Node) -> Node | None:
    """Writes at a boolean mask in linear time, which the fallback kernel does not.

    x[mask] = rows  ->  where(mask, rows[mask.cumsum() - 1], x)
    """
    call, (x, indices, values, accumulates) = graph.call, fx.arguments(node).values()
    found = mask_index_of(indices)
    if not found or fx.dtype(values) != fx.dtype(x) or fx.tensors(x)[0].is_complex():
        return None
    behind = len(fx.shape(x)) - found.dim - found.rank
    values = graph.with_rank(values, found.dim + 1 + behind)
    if fx.shape(values)[found.dim] == 1:
        for _ in range(found.rank - 1):
            values = call(aten.unsqueeze.default, values, found.dim)
    else:
        values = _spread(graph, values, found, behind)
    mask = found.mask
    for _ in range(behind):
        mask = call(aten.unsqueeze.default, mask, -1)
    return call(
        aten.where.self, mask, call(aten.add.Tensor, x, values) if accumulates else values, x
    )


def _spread(graph: GraphEditor, values: Node, found: MaskIndex, behind: int) -> Node:
    """Gives each element of the mask the row that is written there, if it is set."""
    call = graph.call
    counts = call(aten.cumsum.default, call(aten.reshape.default, found.mask, [-1]), 0)
    most = call(aten.full.default, [1], graph.size(values, found.dim), dtype=torch.int64)
    padded = call(
        aten.constant_pad_nd.default, values, [*[0, 0] * behind, 1, 0]
    )  # It may be empty.
    rows = call(
        aten.index_select.default, padded, found.dim, call(aten.minimum.default, counts, most)
    )
    return call(aten.unflatten.int, rows, found.dim, graph.sizes(found.mask))


@rewrite(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, phase="canonicalize")
def index_fill(graph: GraphEditor, node: Node) -> Node | None:
    """Computes index_fill with a mask, since torch's decomposition needs ops without a kernel.

    x.index_fill(dim, index, value)  ->  x.masked_fill(mask of index, value)
    """
    call, (x, dim, index, value) = graph.call, fx.arguments(node).values()
    if not fx.shape(x):
        return None
    size, index = graph.size(x, dim), call(aten.reshape.default, index, [-1])
    nothing = call(aten.zeros.default, [size], dtype=torch.bool)
    mask = call(aten.scatter.value, nothing, 0, graph.wrap_index(index, size), True)
    for _ in range(len(fx.shape(x)) - 1 - dim % len(fx.shape(x))):
        mask = call(aten.unsqueeze.default, mask, -1)
    if fx.op(node) is aten.index_fill.int_Tensor:
        return call(aten.where.self, mask, graph.cast(value, fx.dtype(x)), x)
    return call(aten.masked_fill.Scalar, x, mask, value)


# Cases.


@masked_write.cases
def _masked_write() -> Iterator[Case]:
    def several(x: Tensor) -> list[Tensor]:
        rows, columns = x[..., 0] > 0, x[0] > 0
        by_column = aten.index_put(x, [None, columns], x[:, 0, :1])
        return [x.index_put((rows,), x[rows] * 2), x.index_put((x > 0,), x[x > 0], True), by_column]

    x = randn(3, 4, 5)
    yield values_only(several, x, more=[x.abs(), -x.abs()])


@index_fill.cases
def _index_fill() -> Iterator[Case]:
    def several(x: Tensor, at: Tensor) -> list[Tensor]:
        return [x.index_fill(1, at, -torch.inf), x.T.index_fill(0, at, x.sum())]

    yield values_only(several, (randn(1, 8), torch.tensor([0, -3])))
