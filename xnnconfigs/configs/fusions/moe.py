"""Mixture of experts: each expert is a linear layer over its own tokens alone."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import (
    Builder,
    Case,
    Cause,
    GraphEditor,
    Refusal,
    Value,
    composite,
    fx,
    match,
    rewrite,
)
from xnnconfigs.analysis.axes import before_reshapes, permutation
from xnnconfigs.analysis.graph import behind
from xnnconfigs.core.sizes import LEAST_BOUND

aten = torch.ops.aten
# transformers defines the second, so it may not exist yet.
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def _joined_rows(parts: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    return torch.cat(list(parts))


def _like_joined(parts: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    return parts[0].new_empty((rows, parts[0].shape[1]))


@composite(_joined_rows, like=_like_joined, keeps_half=True)
def joined_rows(b: Builder, parts: Sequence[Value], rows: int) -> Value:
    """Concatenates the experts' results, of whose numbers of rows only the sum is known."""
    return b.concat(parts, 0, total=rows)


@dataclass(frozen=True)
class _ExpertWeights:
    """A stack of constant matrices."""

    stack: Node
    has_outputs_first: bool

    @property
    def count(self) -> int:
        return fx.shape(self.stack)[0]

    def of(self, graph: GraphEditor, expert: int) -> Node:
        """As a linear takes it."""
        matrix = graph.call(aten.select.int, self.stack, 0, expert)
        return matrix if self.has_outputs_first else graph.call(aten.t.default, matrix)


@rewrite(requires=["joined_rows", "bounded_sizes"], phase="expose")
def experts(graph: GraphEditor, node: Node) -> Node | None:
    """Turns a mixture of experts, as grouped_mm or as bmm, into one linear for each expert.

        grouped_mm(x, weights, ends)  ->  cat([linear(x[start:end], weights[e]) for each expert e])

    The weights are packed once, and `quantize` applies to them.
    """
    if str(fx.op(node)) in _GROUPED:
        return _grouped(graph, node)
    if fx.op(node) in (aten.bmm.default, aten.matmul.default):
        return _batched(graph, node)
    return None


def _is_fixed(graph: GraphEditor, node: Node) -> bool:
    """Unlike `is_constant`, it takes weights of any size, and dequantized ones."""
    steps = behind(node, lambda n: n.all_input_nodes)
    return all(fx.is_pure(step) or graph.value(step) is not None for step in steps)


def _weights(stack: Node, has_outputs_first: bool) -> _ExpertWeights:
    if permutation(stack) == (0, 2, 1):
        return _ExpertWeights(stack.all_input_nodes[0], not has_outputs_first)
    return _ExpertWeights(stack, has_outputs_first)


def _grouped(graph: GraphEditor, node: Node) -> Node:
    """The rows come sorted by expert, and `ends` says where each expert's rows end."""
    x, stack, ends, *settings = fx.arguments(node).values()
    if not ends or (len(fx.shape(x)), len(fx.shape(stack))) != (2, 3) or any(settings):
        raise Refusal("only rows in groups, times a matrix for each group, are lowered")
    if not _is_fixed(graph, stack):
        raise Refusal("its matrices are not constants")
    weights, call = _weights(stack, has_outputs_first=False), graph.call
    indices = call(aten.arange.default, graph.size(x, 0))
    passed = call(aten.ge.Tensor, indices, call(aten.unsqueeze.default, ends, 1))
    ids = call(aten.sum.dim_IntList, passed, [0])
    routed = _counted_ids(ends, weights.count)
    most = _most_rows(routed, weights.count) if routed else None
    parts = _by_expert(graph, x, _members(graph, ids, weights.count), weights, most)
    if most is None or len(parts) == 1:  # Rows past the last end belong to no expert.
        rest = graph.size(_places(graph, call(aten.eq.Scalar, ids, weights.count), None), 0)
        parts.append(call(aten.full.default, [rest, fx.shape(node)[1]], 0, dtype=fx.dtype(node)))
    return graph.fuse(joined_rows, parts, graph.size(x, 0))


def _batched(graph: GraphEditor, node: Node) -> Node | None:
    """Each row, as a matrix of one row or column, meets a copy of its expert's matrix."""
    left, right = fx.arguments(node).values()
    for picked, x, unit in ((left, right, 2), (right, left, 1)):
        turned = _weights(picked, has_outputs_first=picked is left)
        pick = _pick(turned.stack) if len(fx.shape(picked)) == len(fx.shape(x)) == 3 else None
        if not pick or not _is_fixed(graph, pick.stack) or graph.value(pick.ids) is not None:
            continue
        if fx.shape(pick.stack)[0] < 2:
            continue
        if fx.shape(x)[unit] != 1 or fx.shape(x)[0] != fx.shape(picked)[0]:
            raise Refusal("it picks matrices, but not one for each row", Cause.ARGUMENT)
        weights, call = _ExpertWeights(pick.stack, turned.has_outputs_first), graph.call
        most, ids = _most_rows(pick.ids, weights.count), pick.ids
        if most is None:  # A negative index counts from the end.
            ids = graph.wrap_index(ids, weights.count)
        members, rows = _members(graph, ids, weights.count), call(aten.squeeze.dim, x, unit)
        parts = _by_expert(graph, rows, members, weights, most)
        joined = graph.fuse(joined_rows, parts, graph.size(x, 0))
        result = call(aten.index_select.default, joined, 0, _sorted_places(graph, members, ids))
        return call(aten.unsqueeze.default, result, unit)
    return None


@dataclass(frozen=True)
class _ExpertPick:
    """`stack[ids]`."""

    stack: Node
    ids: Node


def _pick(node: Node) -> _ExpertPick | None:
    if named := match.call(node, aten.index.Tensor):
        ids = named["indices"][0] if len(named["indices"]) == 1 else None
    elif named := match.call(node, aten.index_select.default):
        ids = named["index"] if named["dim"] == 0 else None
    else:
        return None
    if not ids or len(fx.shape(ids)) != 1 or fx.dtype(ids) not in (torch.int64, torch.int32):
        return None
    return _ExpertPick(named["self"], ids)


def _members(graph: GraphEditor, ids: Node, count: int) -> Node:
    """[experts, rows], True where the row is the expert's."""
    numbers = graph.once(count, partial(graph.constant, torch.arange(count)[:, None]))
    return graph.call(aten.eq.Tensor, numbers, ids)


def _places(graph: GraphEditor, flags: Node, most: int | None) -> Node:
    def make() -> Node:
        found = graph.call(aten.nonzero.default, flags)
        if most is not None and fx.is_dynamic(count := fx.shape(found)[0]):
            graph.promise(found, most=max(most, LEAST_BOUND), symbol=count)
        return graph.call(aten.reshape.default, found, [-1])

    return graph.once(("places", flags), make)


def _by_expert(
    graph: GraphEditor, x: Node, members: Node, weights: _ExpertWeights, most: int | None
) -> list[Node]:
    parts = []
    for expert in range(weights.count):
        indices = _places(graph, graph.call(aten.select.int, members, 0, expert), most)
        rows = graph.call(aten.index_select.default, x, 0, indices)
        parts.append(graph.call(aten.linear.default, rows, weights.of(graph, expert)))
    return parts


def _sorted_places(graph: GraphEditor, members: Node, ids: Node) -> Node:
    """Where each row lies once the rows are sorted by expert. A wrong id is an error here."""
    call = graph.call
    counted = call(aten.cumsum.default, call(aten.reshape.default, members, [-1]), 0)
    table = call(aten.reshape.default, counted, [fx.shape(members)[0], -1])
    wide = call(aten._to_copy.default, ids, dtype=torch.int64)
    own = call(aten.gather.default, table, 0, call(aten.unsqueeze.default, wide, 0))
    return call(aten.sub.Scalar, call(aten.reshape.default, own, [-1]), 1)


def _counted_ids(ends: Node, count: int) -> Node | None:
    """ids, if the ends are `cumsum(histc(ids))` with one bin for each expert."""
    summed = match.call(ends, aten.cumsum.default)
    bins = match.call(summed["self"], aten.histc.default) if summed else None
    if not bins or (bins["bins"], bins["min"], bins["max"]) != (count, 0, count - 1):
        return None
    cast = match.call(bins["self"], aten._to_copy.default)
    ids = cast["self"] if cast and cast["dtype"] == torch.float32 else bins["self"]
    is_sorted = fx.op(ids) is operator.getitem and fx.op(ids.args[0]) is aten.sort.default
    return ids.args[0].args[0] if is_sorted and ids.args[1] == 0 else ids


def _most_rows(ids: Node, count: int) -> int | None:
    """The most tokens, if the ids come from topk, which gives a token no expert twice."""
    ids = before_reshapes(ids)
    is_second = fx.op(ids) is operator.getitem and ids.args[1] == 1
    top = match.call(ids.args[0], aten.topk.default) if is_second else None
    if not top or fx.shape(top["self"])[top["dim"]] != count:
        return None
    tokens = list(fx.shape(ids))
    del tokens[top["dim"]]
    return fx.size_range(ids, math.prod(tokens))[1]


# Cases.


@experts.cases
@joined_rows.cases
def _experts() -> Iterator[Case]:
    stack = randn(3, 8, 16)

    def batched(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return torch.bmm(x[:, None], stack[ids])[:, 0]

    lists = [0, 2, 2, 1], [1, 1], [-1, 0, 2, 2, 0, 0]
    first, *more = ((randn(len(ids), 8), torch.tensor(ids)) for ids in lists)
    rows, nodes = {0: Dim("rows", max=6)}, {"FullyConnected": 3}
    yield Case(batched, first, more=more, dynamic=[rows, rows], nodes=nodes, traps=False)
