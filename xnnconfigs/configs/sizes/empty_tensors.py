"""Tensors without elements, on which several fallback kernels fail."""

from collections.abc import Iterator

import torch
from torch import Tensor, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten


@rewrite(phase="canonicalize")
def empty_results(graph: GraphEditor, node: Node) -> list[Node] | None:
    """Does not compute a result that has no elements.

    x[:0].sort()  ->  zeros(0), zeros(0)
    """
    results = fx.tensors(node)
    if not results or not fx.is_pure(node) or not any(map(fx.tensors, node.all_input_nodes)):
        return None
    are_empty = all(all(type(n) is int for n in t.shape) and not t.numel() for t in results)
    if not are_empty or fx.op(node).is_view or fx.moves_data(node) or results[0].is_complex():
        return None
    return [graph.call(aten.zeros.default, list(t.shape), dtype=t.dtype) for t in results]


@rewrite(aten.index_select.default, aten.roll.default, phase="legalize")
def empty_selections(graph: GraphEditor, node: Node) -> Node | None:
    """Selects from an axis that may be empty with `index`, since index_select and roll fail there.

    x.index_select(0, rows)  ->  x[rows]
    """
    call, named = graph.call, fx.arguments(node)
    x = named["self"]
    if fx.op(node) is aten.index_select.default:
        rows = named["index"]
        if not (fx.shape(x) and fx.shape(rows)):
            return None
        is_at_risk = graph.may_be_empty(x, named["dim"]) and graph.may_be_empty(rows, 0)
        return _indexed(graph, x, named["dim"], rows) if is_at_risk else None
    if not any(graph.may_be_empty(x, dim) for dim in named["dims"]):
        return None
    for shift, dim in zip(named["shifts"], named["dims"], strict=True):
        count = graph.size(x, dim)
        period = call(aten.clamp.default, call(aten.full.default, [1], count, dtype=torch.int64), 1)
        sources = call(aten.sub.Tensor, call(aten.arange.default, count), shift)
        x = _indexed(graph, x, dim, call(aten.remainder.Tensor, sources, period))
    return x


def _indexed(graph: GraphEditor, x: Node, dim: int, rows: Node) -> Node:
    return graph.call(aten.index.Tensor, x, [*[None] * (dim % len(fx.shape(x))), rows])


# Cases.


@empty_results.cases
def _empty_results() -> Iterator[Case]:
    yield values_only(
        lambda x: [*x[:0].sort(0), x[:0].amax(1), *x[:0].median(1), x + 1], randn(3, 4)
    )


@empty_selections.cases
def _empty_selections() -> Iterator[Case]:
    def several(x: Tensor) -> list[Tensor]:
        return [x.argsort(0, True), x.roll(2, 0), x[x[:, 0] > 0]]

    yield values_only(
        several, randn(5, 4), more=[randn(0, 4), randn(1, 4)], dynamic={0: Dim("n", max=8)}
    )
