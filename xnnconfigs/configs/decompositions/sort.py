"""Sorting and counting whole numbers, as routers do. The runtime has no kernels for these."""

import operator
from collections.abc import Iterator

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis.positions import INTEGERS
from xnnconfigs.configs.editing import replace_results
from xnnconfigs.core.phases import Phase

aten = torch.ops.aten
_SORTS = (aten.sort.default, aten.sort.stable)
_ARGSORTS = (aten.argsort.default, aten.argsort.stable)
_MOST_BINS = 1024


@rewrite(*_SORTS, *_ARGSORTS, aten.histc.default, aten.index_copy.default, phase=Phase.EXPOSE)
def sorting(graph: GraphEditor, node: Node) -> Node | None:
    """sort, argsort and histc of a list of whole numbers. Undoing a sort copies whole rows."""
    if fx.op(node) is aten.histc.default:
        return _counts(graph, node)
    if fx.op(node) is aten.index_copy.default:
        return _unsorted(graph, node)
    named = fx.arguments(node)
    if len(fx.shape(named["self"])) != 1 or fx.dtype(named["self"]) not in INTEGERS:
        return None
    x = named["self"]
    may_be_empty = fx.size_range(x, fx.shape(x)[0])[0] == 0
    results = (_sorted_if_any if may_be_empty else _sorted)(graph, x, named["descending"])
    graph.once("orders", set[Node]).add(results[1])
    return results[1] if fx.op(node) in _ARGSORTS else replace_results(graph, node, results)


def _sorted(graph: GraphEditor, x: Node, descending: bool) -> list[Node]:
    """topk leaves equal numbers in any order, so a second one puts them in a stable one."""
    call = graph.call
    count = graph.size(x, 0) or call(aten.sym_size.int, x, 0)
    first = call(aten.topk.default, x, count, 0, descending)
    values, places = (call(operator.getitem, first, index) for index in range(2))
    earlier = call(
        aten.clamp.default, call(aten.sub.Scalar, call(aten.arange.default, count), 1), 0
    )
    is_new = call(aten.ne.Tensor, values, call(aten.index_select.default, values, 0, earlier))
    ranks = call(aten.mul.Scalar, call(aten.cumsum.default, is_new, 0), 2**32)
    second = call(aten.topk.default, call(aten.add.Tensor, ranks, places), count, 0, False)
    return [values, call(aten.bitwise_and.Scalar, call(operator.getitem, second, 0), 2**32 - 1)]


def _sorted_if_any(graph: GraphEditor, x: Node, descending: bool) -> list[Node]:
    """The runtime's topk and index_select fail on an empty list, so it gets one more element."""
    dtype = fx.tensors(x)[0].dtype
    last = torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max
    longer = graph.call(aten.cat.default, [x, graph.constant(torch.tensor([last], dtype=dtype))])
    indices = graph.call(aten.arange.default, graph.size(x, 0))
    results = _sorted(graph, longer, descending)
    return [graph.call(aten.index_select.default, result, 0, indices) for result in results]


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


def _unsorted(graph: GraphEditor, node: Node) -> Node | None:
    """`empty_like(rows).index_copy(0, order, rows)`, for an order that names each row once."""
    base, dim, order, rows = fx.arguments(node).values()
    is_sort = order in graph.once("orders", set[Node])
    if (
        not is_sort
        or fx.op(base) is not aten.empty_like.default
        or fx.shape(rows) != fx.shape(base)
    ):
        return None
    places = graph.call(aten.arange.default, graph.size(order, 0))
    inverse = graph.call(aten.scatter.src, places, 0, order, places)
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
