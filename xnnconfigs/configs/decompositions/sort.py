"""Sorting, counting and medians. The runtime has no kernels for these."""

import math
import operator
from collections.abc import Iterator
from functools import partial

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, fx, graph_pass, match, rewrite
from xnnconfigs.analysis.positions import INTEGERS
from xnnconfigs.configs.samples import values_only
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten
_SORTS = (aten.sort.default, aten.sort.stable)
_ARGSORTS = (aten.argsort.default, aten.argsort.stable)
_MOST_BINS = 1024


@graph_pass(*_SORTS, *_ARGSORTS, aten.histc.default, aten.index_copy.default, phase="expose")
def sorting(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Computes sort, argsort and histc of integers with ops that have kernels.

    x.sort()  ->  x.topk(n, largest=False)
    """
    return partial(_replace_sort, graph, set())


def _replace_sort(graph: GraphEditor, orders: set[Node], node: Node) -> Node | list[Node] | None:
    """`orders` holds the indices of the sorts so far."""
    if fx.op(node) is aten.histc.default:
        return _counts(graph, node)
    if fx.op(node) is aten.index_copy.default:
        return _unsorted(graph, node, orders)
    named = fx.arguments(node)
    x = named["self"]
    if not fx.shape(x):
        return None
    dtype = fx.tensors(x)[0].dtype
    x = x if dtype.is_floating_point or dtype in INTEGERS else graph.cast(x, torch.int32)
    dim, descending = named["dim"] % len(fx.shape(x)), named["descending"]
    if 0 in fx.shape(x):
        return None
    if not _may_be_empty(x, dim):
        results = stably_sorted(graph, x, dim, descending)
    else:
        results = stably_sorted(graph, with_last(graph, x, dim, descending), dim, descending)
        indices = graph.call(aten.arange.default, graph.size(x, dim))
        results = [graph.call(aten.index_select.default, part, dim, indices) for part in results]
    orders.add(results[1])
    return results[1] if fx.op(node) in _ARGSORTS else [graph.cast(results[0], dtype), results[1]]


def stably_sorted(graph: GraphEditor, x: Node, dim: int, descending: bool) -> list[Node]:
    """topk leaves equal numbers in any order, so a second one puts them in a stable one."""
    call = graph.call
    count = graph.size(x, dim) or call(aten.sym_size.int, x, dim)
    first = call(aten.topk.default, x, count, dim, descending)
    values, indices = (call(operator.getitem, first, index) for index in range(2))
    before = call(aten.sub.Scalar, call(aten.arange.default, count), 1)
    earlier = call(aten.clamp.default, before, 0)
    previous = call(aten.index_select.default, values, dim, earlier)
    is_new = call(aten.ne.Tensor, values, previous)
    if fx.tensors(x)[0].is_floating_point():  # To a sort, one NaN equals another.
        numbers = (call(aten.eq.Tensor, each, each) for each in (values, previous))
        is_new = call(aten.logical_and.default, is_new, call(aten.logical_or.default, *numbers))
    ranks = call(aten.mul.Scalar, call(aten.cumsum.default, is_new, dim), 2**32)
    second = call(aten.topk.default, call(aten.add.Tensor, ranks, indices), count, dim, False)
    return [values, call(aten.bitwise_and.Scalar, call(operator.getitem, second, 0), 2**32 - 1)]


def _may_be_empty(x: Node, dim: int) -> bool:
    return fx.is_dynamic(fx.shape(x)[dim]) and fx.size_range(x, fx.shape(x)[dim])[0] < 1


def with_last(graph: GraphEditor, x: Node, dim: int, descending: bool) -> Node:
    """With one more element that sorts last. The runtime's topk fails on an empty axis."""
    dtype = fx.tensors(x)[0].dtype
    if dtype.is_floating_point:
        last = -math.inf if descending else math.nan
    else:
        last = torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max
    sizes = [1 if axis == dim else size for axis, size in enumerate(graph.sizes(x))]
    ends = graph.call(aten.expand.default, graph.constant(torch.tensor([last], dtype=dtype)), sizes)
    return graph.call(aten.cat.default, [x, ends], dim)


@rewrite(aten.median.dim, aten.median.default, aten.kthvalue.default, phase="decompose")
def order_statistics(graph: GraphEditor, node: Node) -> list[Node] | None:
    """Computes median and kthvalue as the last of the k smallest elements.

    x.kthvalue(k)  ->  x.topk(k, largest=False)[..., -1]
    """
    call, named = graph.call, fx.arguments(node)
    x, dim = named["self"], named.get("dim", 0)
    if "dim" not in named or not fx.shape(x):
        x = call(aten.reshape.default, x, [-1])
    dim %= len(fx.shape(x))
    count = graph.size(x, dim) or call(aten.sym_size.int, x, dim)
    if 0 in fx.shape(x):
        return None
    if isinstance(count, Node):  # The median of nothing is the NaN that is added.
        x_and_last = with_last(graph, x, dim, False)
        smallest = call(aten.topk.default, x_and_last, call(operator.add, count, 1), dim, False)
        last = call(aten.full.default, [1], named.get("k", count), dtype=torch.int64)
        at = call(aten.clamp.default, call(aten.sub.Tensor, last, 1), 0)
        at = at if "k" in named else call(aten.div.Tensor_mode, at, 2, rounding_mode="floor")
        parts = (call(operator.getitem, smallest, n) for n in (0, 1))
        results = [
            call(aten.squeeze.dim, call(aten.index_select.default, p, dim, at), dim) for p in parts
        ]
    else:
        smallest = call(aten.topk.default, x, named.get("k", (count + 1) // 2), dim, False)
        parts = (call(operator.getitem, smallest, n) for n in (0, 1))
        results = [call(aten.select.int, part, dim, -1) for part in parts]
    if "k" not in named and fx.tensors(x)[0].is_floating_point():  # A median is the first NaN.
        is_nan = call(aten.isnan.default, x)
        has_nan = call(aten.any.dim, is_nan, dim)
        spare = [*[0, 0] * (len(fx.shape(x)) - dim - 1), 0, 1]  # argmax fails on an empty axis.
        flags = call(aten.constant_pad_nd.default, graph.cast(is_nan, torch.uint8), spare)
        first = call(aten.argmax.default, flags, dim)
        values = call(aten.masked_fill.Scalar, results[0], has_nan, math.nan)
        results = [values, call(aten.where.self, has_nan, first, results[1])]
    if named.get("keepdim") and fx.shape(named["self"]):
        results = [call(aten.unsqueeze.default, result, dim) for result in results]
    return results


def _counts(graph: GraphEditor, node: Node) -> Node | None:
    """With as many bins as there are numbers from `min` to `max`, each bin counts one."""
    x, bins, least, most = fx.arguments(node).values()
    cast = match.call(x, aten._to_copy.default)
    whole = cast["self"] if cast and fx.dtype(x) == torch.float32 else x
    if fx.dtype(whole) not in INTEGERS or not 1 < bins <= _MOST_BINS:
        return None
    if (least, most) != (0, bins - 1):
        return None
    numbers = graph.constant(torch.arange(bins)[:, None])
    equal = graph.call(aten.eq.Tensor, numbers, graph.call(aten.reshape.default, whole, [-1]))
    counts = graph.call(aten.sum.dim_IntList, equal, [1])
    return graph.call(aten._to_copy.default, counts, dtype=fx.dtype(node))


def _unsorted(graph: GraphEditor, node: Node, orders: set[Node]) -> Node | None:
    """`empty_like(rows).index_copy(0, order, rows)`, for an order that names each row once."""
    base, dim, order, rows = fx.arguments(node).values()
    fills_it = fx.op(base) is aten.empty_like.default and fx.shape(rows) == fx.shape(base)
    if not fills_it or order not in orders:
        return None
    positions = graph.call(aten.arange.default, graph.size(order, 0))
    inverse = graph.call(aten.scatter.src, positions, 0, order, positions)
    return graph.call(aten.index_select.default, rows, dim, inverse)


# Cases.


@sorting.cases
def _sorting() -> Iterator[Case]:
    def route(x: torch.Tensor, ids: torch.Tensor) -> list[torch.Tensor]:
        values, order = ids.sort(stable=True)
        back = torch.empty_like(x).index_copy(0, order, x).sin()
        counts = torch.histc(ids.float(), 4, 0, 3)
        return [values, order, back, counts, ids.argsort(descending=True, stable=True)]

    first, *more = ((randn(n, 4), torch.randint(-1, 6, (n,))) for n in (5, 40, 2))
    rows = {0: Dim("rows", max=40)}
    yield Case(route, first, more=more, dynamic=[rows, rows], traps=False)
    descending = partial(torch.sort, dim=0, descending=True, stable=True)
    yield Case(descending, randn(9, 3).round(), may_stay=["topk"], delegates=0, traps=False)


@order_statistics.cases
def _order_statistics() -> Iterator[Case]:
    def picked(x: torch.Tensor) -> list[torch.Tensor]:
        return [*x.median(1, True), x.median() * 2, *x.kthvalue(2, 0)]

    holed = randn(3, 7)
    holed[1, 4] = math.nan
    yield values_only(picked, randn(3, 4), more=[holed], dynamic={1: Dim("n", min=4, max=9)})
