"""Gathers at constant indices, as slices and concatenations."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, fx, rewrite
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.configs.decompositions.index_runs import picked
from xnnconfigs.configs.samples import between_arithmetic

aten = torch.ops.aten
_ALONG_ONE_AXIS = (aten.index_select.default, aten.gather.default, aten.take_along_dim.default)


@rewrite(aten.index.Tensor, *_ALONG_ONE_AXIS, phase="decompose")
def fixed_indices(graph: GraphEditor, node: Node) -> Node | None:
    """Turns a gather at constant indices into slices, if the indices form few or regular runs.

    x[[0, 1, 2, 7]]  ->  cat([x[:3], x[7:8]])
    """
    named = fx.arguments(node)
    x = named["self"]
    if not is_float(x) or not fx.shape(x) or 0 in fx.shape(node) or graph.value(x) is not None:
        return None
    if fx.op(node) is aten.index.Tensor:
        return _indexed(graph, x, named["indices"])
    if named["dim"] is None:
        return None
    dim = named["dim"] % len(fx.shape(x))
    index = contents(graph, named.get("index") or named["indices"])
    if index is None or not _lies_within(index, 0, x, dim):
        return None
    if fx.op(node) is aten.index_select.default:
        return picked(graph, x, dim, index.flatten().tolist())
    if any(map(fx.is_dynamic, fx.shape(x))) or not index.dim():
        return None
    sizes = enumerate(zip(fx.shape(x), fx.shape(node), strict=True))
    if any(new > old for axis, (old, new) in sizes if axis != dim):
        return None  # take_along_dim broadcasts its input too.
    return _gathered(graph, x, dim, index.expand(fx.shape(node)))


def _lies_within(index: torch.Tensor, least: int, x: Node, dim: int) -> bool:
    size = fx.shape(x)[dim]
    return not fx.is_dynamic(size) and least <= int(index.min()) and int(index.max()) < size


def _indexed(graph: GraphEditor, x: Node, indices: list[Node | None]) -> Node | None:
    """The indexed axes become one, which is then picked from."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    flat = torch.zeros((), dtype=torch.long)
    for dim in dims:
        index, size = contents(graph, indices[dim]), fx.shape(x)[dim]
        if index is None or index.dtype not in (torch.int64, torch.int32):
            return None
        if not _lies_within(index, -size, x, dim):
            return None
        flat = flat * size + index.long() % size
    first = dims[0]
    if dims != list(range(first, first + len(dims))):  # Then PyTorch puts the new axes in front.
        others = [dim for dim in range(len(fx.shape(x))) if dim not in dims]
        x, first = graph.call(aten.permute.default, x, [*dims, *others]), 0
    x = graph.call(aten.flatten.using_ints, x, first, first + len(dims) - 1)
    result = picked(graph, x, first, flat.flatten().tolist())
    if not flat.dim():
        return graph.call(aten.squeeze.dim, result, first)
    return graph.call(aten.unflatten.int, result, first, list(flat.shape))


def _gathered(graph: GraphEditor, x: Node, dim: int, index: torch.Tensor) -> Node:
    """The axes along which the index differs join the one that it picks from."""
    for axis, size in enumerate(index.shape):
        if axis != dim and size < fx.shape(x)[axis]:
            x = graph.call(aten.slice.Tensor, x, axis, 0, size)
    shape, axes = list(index.shape), range(index.dim())
    alike = [a for a in axes if a != dim and bool((index == index.narrow(a, 0, 1)).all())]
    order = [*(a for a in axes if a != dim and a not in alike), dim, *alike]
    width = math.prod(shape[axis] for axis in alike)
    rows = index.permute(order).reshape(-1, shape[dim], width)[..., 0]
    positions = rows + fx.shape(x)[dim] * torch.arange(len(rows))[:, None]
    if not alike and len(rows) == 1:
        return picked(graph, x, dim, positions.flatten().tolist())
    turned = graph.call(aten.permute.default, x, order)
    table = graph.call(aten.reshape.default, turned, [-1, width])
    result = picked(graph, table, 0, positions.flatten().tolist())
    result = graph.call(aten.reshape.default, result, [shape[axis] for axis in order])
    return graph.call(aten.permute.default, result, [order.index(axis) for axis in axes])


# Cases.


@fixed_indices.cases
def _fixed_indices() -> Iterator[Case]:
    order = torch.tensor([5, 6, 7, 0, 0, 0, 4, 3, 2, 1])
    shuffle = torch.arange(512).view(2, 256).T.flatten()
    rows, cols = torch.tensor([[0], [-1]]), torch.tensor([1, 3, 2])
    spread, scattered = order[:, None].expand(1, 10, 6), torch.randperm(100)

    def picking(move: Callable[[torch.Tensor], torch.Tensor], *shape: int, **wanted: Any) -> Case:
        return Case(between_arithmetic(move), randn(shape), **wanted)

    yield picking(lambda x: x[:, order], 2, 8, 6, 7, extreme=True)
    yield picking(lambda x: x.index_select(1, shuffle), 2, 512, nodes={"StaticSlice": 0})
    yield picking(lambda x: x[shuffle[2:]], 512, nodes={"StaticSlice": 2}, traps=False)
    yield picking(lambda x: x[:, rows, cols] + x[:, rows, :, cols].sum(), 2, 8, 6, 7, traps=False)
    yield picking(lambda x: x.gather(1, spread), 2, 8, 6, traps=False)
    yield picking(lambda x: x.gather(1, (cols + rows) % 4), 3, 4, traps=False)
    yield picking(lambda x: x[scattered], 100, refused=Cause.COST)
