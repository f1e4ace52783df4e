"""Ops that pick elements at places known ahead of time."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.dtypes import is_float
from xnnconfigs.configs.picking import picked
from xnnconfigs.configs.precomputing import contents

aten = torch.ops.aten
_PADS = {
    aten.pad.default: None,
    **dict.fromkeys(
        (
            aten.reflection_pad1d.default,
            aten.reflection_pad2d.default,
            aten.reflection_pad3d.default,
        ),
        "reflect",
    ),
    **dict.fromkeys(
        (
            aten.replication_pad1d.default,
            aten.replication_pad2d.default,
            aten.replication_pad3d.default,
        ),
        "replicate",
    ),
}
_INDEXED = (
    aten.index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.take_along_dim.default,
)


@rewrite(*_PADS, aten.roll.default, aten.repeat_interleave.self_int)
def fixed_moves(graph: GraphEditor, node: Node) -> Node | None:
    """Reflect, replicate and circular padding, roll and repeat_interleave, along fixed axes."""
    named = fx.arguments(node)
    x = named["self"]
    if not fx.shape(x) or 0 in (*fx.shape(x), *fx.shape(node)):
        return None
    if fx.op(node) is aten.roll.default:
        return _rolled(graph, x, named["shifts"], named["dims"])
    if fx.op(node) is aten.repeat_interleave.self_int:
        return _repeated(graph, x, named["repeats"], named["dim"])
    mode = _PADS[fx.op(node)] or named["mode"]
    amounts = named.get("pad") or named.get("padding")
    if mode == "constant" or not amounts or any(isinstance(n, Node) for n in amounts):
        return None
    for dim, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if any(pair):
            x = _moved(graph, x, -dim, partial(_padded_places, pair, mode))
    return x if x is not named["self"] else None


def _padded_places(amounts: tuple[int, int], mode: str, places: torch.Tensor) -> torch.Tensor:
    return F.pad(places.double()[None], amounts, mode)[0].long()


def _rolled(graph: GraphEditor, x: Node, shifts: list[int], dims: list[int]) -> Node | None:
    if any(isinstance(shift, Node) for shift in shifts):
        return None
    if not dims:
        flat = _rolled(graph, graph.call(aten.reshape.default, x, [-1]), shifts, [0])
        return graph.call(aten.reshape.default, flat, list(fx.shape(x)))
    for shift, dim in zip(shifts, dims, strict=True):
        x = _moved(graph, x, dim, partial(torch.roll, shifts=shift))
    return x


def _repeated(graph: GraphEditor, x: Node, repeats: int | Node, dim: int | None) -> Node | None:
    """With fewer dynamic axes, its own decomposition is as good."""
    if isinstance(repeats, Node) or dim is None or sum(map(fx.is_dynamic, fx.shape(x))) < 2:
        return None
    return _moved(graph, x, dim, partial(torch.repeat_interleave, repeats=repeats))


def _moved(
    graph: GraphEditor, x: Node, dim: int, move: Callable[[torch.Tensor], torch.Tensor]
) -> Node:
    """Does to an axis what `move` does to the numbers of its places."""
    dim %= len(fx.shape(x))
    places = move(torch.arange(_fixed(fx.shape(x)[dim])))
    if is_float(x):
        return picked(graph, x, dim, places.tolist())
    return graph.call(aten.index_select.default, x, dim, graph.constant(places))


def _fixed(size: int) -> int:
    if fx.is_dynamic(size):
        advice = "Fix the size of that axis, or pad it with a constant."
        raise Refusal(
            "XNNPACK cannot count from the end of a dynamic axis", Cause.DYNAMIC_SHAPE, advice
        )
    return size


@rewrite(*_INDEXED)
def fixed_indices(graph: GraphEditor, node: Node) -> Node | None:
    """index, index_select, gather and take_along_dim, at constant places in few or regular runs."""
    named = fx.arguments(node)
    x = named["self"]
    if not is_float(x) or not fx.shape(x) or 0 in fx.shape(node) or graph.value(x) is not None:
        return None
    if fx.op(node) is aten.index.Tensor:
        return _indexed(graph, x, named["indices"])
    if named["dim"] is None:
        return None
    dim, index = (
        named["dim"] % len(fx.shape(x)),
        contents(graph, named.get("index") or named["indices"]),
    )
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
    places = rows + fx.shape(x)[dim] * torch.arange(len(rows))[:, None]
    if not alike and len(rows) == 1:
        return picked(graph, x, dim, places.flatten().tolist())
    turned = graph.call(aten.permute.default, x, order)
    table = graph.call(aten.reshape.default, turned, [-1, width])
    result = picked(graph, table, 0, places.flatten().tolist())
    result = graph.call(aten.reshape.default, result, [shape[axis] for axis in order])
    return graph.call(aten.permute.default, result, [order.index(axis) for axis in axes])


# Cases.


def _inside(move: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: move(x * 2) * 3


@fixed_moves.cases
def _fixed_moves() -> Iterator[Case]:
    def padded(x: torch.Tensor) -> list[torch.Tensor]:
        modes = ("reflect", "replicate", "circular")
        return [F.pad(x * 2, (5, 1, 0, 2), mode) for mode in modes]

    x = randn(2, 3, 6, 7)
    yield Case(padded, x, extreme=True)
    yield Case(_inside(lambda x: F.pad(x, (-2, 3, 1, 1, 2, 0), "reflect")), x, traps=False)
    yield Case(_inside(lambda x: x.roll((-3, 9), (2, 3)).roll(5)), x, traps=False)
    heights = {2: Dim("height", min=4, max=9)}
    yield Case(_inside(lambda x: x.roll(1, 1)), x, more=[randn(2, 3, 9, 7)], dynamic=heights)
    yield Case(padded, x, dynamic=heights, refused=Cause.DYNAMIC_SHAPE)


@fixed_indices.cases
def _fixed_indices() -> Iterator[Case]:
    x, order = randn(2, 8, 6, 7), torch.tensor([5, 6, 7, 0, 0, 0, 4, 3, 2, 1])
    shuffle = torch.arange(512).view(2, 256).T.flatten()
    rows, columns = torch.tensor([[0], [-1]]), torch.tensor([1, 3, 2])
    yield Case(_inside(lambda x: x[:, order]), x, extreme=True)
    yield Case(
        _inside(lambda x: x.index_select(1, shuffle)), randn(2, 512), nodes={"StaticSlice": 0}
    )
    yield Case(_inside(lambda x: x[shuffle[2:]]), randn(512), nodes={"StaticSlice": 2}, traps=False)
    yield Case(
        _inside(lambda x: x[:, rows, columns] + x[:, rows, :, columns].sum()), x, traps=False
    )
    yield Case(
        _inside(lambda x: x.gather(1, order[:, None].expand(1, 10, 6))), randn(2, 8, 6), traps=False
    )
    yield Case(_inside(lambda x: x.gather(1, (columns + rows) % 4)), randn(3, 4), traps=False)
    scattered = torch.randperm(100)
    yield Case(_inside(lambda x: x[scattered]), randn(100), refused=Cause.COST)
