"""Rotary position embedding."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.axes import permutation, reshaped_from
from xnnconfigs.analysis.graph import nearby
from xnnconfigs.configs.samples import rotary
from xnnconfigs.core.sizes import dynamic_count

aten = torch.ops.aten
_FLATTENS = (aten.reshape.default, aten.flatten.using_ints)
_ENDINGS = (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default, aten.cat.default, *_FLATTENS)
_STEPS = (*_ENDINGS, aten.mul.Tensor, aten.neg.default, aten.roll.default, aten.stack.default)
_MOST_STEPS = 16


@dataclass(frozen=True)
class _Halved:
    """A tensor whose halves RoPE mixes: the front and the back, or the even and the odd places."""

    x: Node
    is_interleaved: bool


@dataclass(frozen=True)
class _Term:
    """`sign * (one half of x) * (one half of a table)`."""

    half: int
    sign: int = 1
    table: Node | None = None
    table_half: int | None = None  # None for a table that is half as wide as x.


@rewrite(*_ENDINGS, requires=["reduce"], phase="fuse")
def rope(graph: GraphEditor, node: Node) -> Node | None:
    """Fuses RoPE into one multiplication with a table that all layers share, and one mean.

        x * cos + cat(-x2, x1) * sin                  ->  mean(x * table)
        cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)  ->  the same

    x1 and x2 may also be the even and the odd places, joined by stack.
    With two dynamic axes, or in float16, it is lowered as it is written.
    """
    shape = fx.shape(node) if fx.dtype(node) in (torch.float32, torch.bfloat16) else ()
    if not 0 < len(shape) <= 4 or dynamic_count(shape) > 1 or fx.data_sizes(node):
        return None
    if fx.is_dynamic(shape[-1]) or shape[-1] % 2:
        return None
    cuts = filter(None, map(_half_of, nearby(node, _STEPS, _MOST_STEPS)))
    for source in dict.fromkeys(cut.source for cut in cuts if fx.shape(cut.source.x) == shape):
        halves = [_terms(node, half, source) or [] for half in (0, 1)]
        if any(sorted(term.half for term in terms) != [0, 1] for terms in halves):
            continue
        by_source = [term for i in (0, 1) for terms in halves for term in terms if term.half == i]
        tables = [term.table for term in by_source if term.table]
        if len(tables) < 4:
            continue
        widths = [shape[-1] // (2 if term.table_half is None else 1) for term in by_source]
        is_narrow = [fx.shape(table)[-1:] for table in tables] != [(n,) for n in widths]
        if is_narrow or len({fx.shape(table)[:-1] for table in tables}) > 1:
            raise Refusal("not fused as RoPE: its tables differ in shape, or are too narrow")
        return _rotated(graph, source, by_source)
    return None


@dataclass(frozen=True)
class _Half:
    source: _Halved
    number: int


def _half_of(node: Node) -> _Half | None:
    """For a half of the last axis. A roll counts, since it may swap the halves."""
    if fx.op(node) is aten.roll.default:
        return _Half(_Halved(node.all_input_nodes[0], False), 0)
    if cut := match.call(node, aten.slice.Tensor):
        x, start, step, head_dim = cut["self"], cut["start"], cut["step"], fx.shape(cut["self"])[-1]
        is_half = fx.shape(node) == (*fx.shape(x)[:-1], head_dim // 2)
        if is_half and (start, step) in ((0, 1), (head_dim // 2, 1), (0, 2), (1, 2)):
            return _Half(_Halved(x, step == 2), int(start > 0))
    pick = match.call(node, aten.select.int)
    if fx.op(node) is operator.getitem and (pick := match.call(node.args[0], aten.unbind.int)):
        pick["index"] = node.args[1]
    if not pick or pick["dim"] not in (-1, len(fx.shape(node))) or not fx.shape(node):
        return None
    x = reshaped_from(pick["self"], (*fx.shape(node)[:-1], 2 * fx.shape(node)[-1]))
    is_fixed = isinstance(pick["index"], int)
    return _Half(_Halved(x, True), pick["index"] % 2) if x and is_fixed else None


def _joined(node: Node, is_interleaved: bool) -> list[Node]:
    """The two halves that the node puts together, or none."""
    join, dim = match.call(node, aten.cat.default), len(fx.shape(node)) - 1
    if is_interleaved:
        stacked = node.args[0] if fx.op(node) in _FLATTENS else None
        join, dim = match.call(stacked, aten.stack.default), dim + 1
    return join["tensors"] if join and join["dim"] == dim and len(join["tensors"]) == 2 else []


def _terms(node: object, half: int | None, source: _Halved, depth: int = 0) -> list[_Term] | None:
    """One half of a tensor as a sum of terms. With None, all of one that is half as wide as x."""
    x, (*rows, head_dim) = source.x, fx.shape(source.x)
    if not isinstance(node, Node) or fx.dtype(node) != fx.dtype(x) or depth > _MOST_STEPS // 2:
        return None
    if fx.shape(node) != (*rows, head_dim // 2 if half is None else head_dim):
        return None
    op, inner = fx.op(node), partial(_terms, source=source, depth=depth + 1)
    if half is None and op is not aten.roll.default and (cut := _half_of(node)):
        return [_Term(cut.number)] if cut.source == source else None
    if half is not None and node is x:
        return [_Term(half)]
    if half is not None and (parts := _joined(node, source.is_interleaved)):
        return inner(parts[half], None)
    if op not in _STEPS or op in (aten.cat.default, aten.stack.default, *_FLATTENS):
        return None
    first, *rest = fx.arguments(node).values()
    if op is aten.roll.default:
        swaps = [abs(n) for n in rest[0]] == [head_dim // 2] and rest[1] in ([-1], [len(rows)])
        is_half = half is not None and not source.is_interleaved
        return inner(first, 1 - (half or 0)) if swaps and is_half else None

    def times(a: Node, b: Node | float) -> list[_Term] | None:
        for operand, factor in match.either_way(a, b):
            terms = inner(operand, half)
            if terms and factor in (1, -1):
                return [replace(term, sign=term.sign * int(factor)) for term in terms]
            is_table = isinstance(factor, Node) and fx.dtype(factor) == fx.dtype(x)
            if terms and is_table and not any(term.table for term in terms):
                return [replace(term, table=factor, table_half=half) for term in terms]
        return None

    if op in (aten.neg.default, aten.mul.Tensor):
        return times(first, rest[0] if rest else -1)
    if op is aten.addcmul.default:
        second = times(*rest[:2])
    else:
        second = times(rest[0], 1 if op is aten.add.Tensor else -1)
    terms = inner(first, half)
    return terms + second if terms and second and rest[-1] == 1 else None


def _rotated(graph: GraphEditor, source: _Halved, terms: list[_Term]) -> Node:
    call, x, (*rows, head_dim) = graph.call, source.x, fx.shape(source.x)
    order = permutation(x)
    if order and order[-1] == len(rows):  # Turning the tables once spares each layer a node.
        back = [order.index(dim) for dim in range(len(order))]
        tables = (graph.with_rank(term.table, len(order)) for term in terms if term.table)
        turned = [call(aten.permute.default, table, back) for table in tables]
        terms = [replace(term, table=table) for term, table in zip(terms, turned, strict=True)]
        earlier = replace(source, x=x.all_input_nodes[0])
        return call(aten.permute.default, _rotated(graph, earlier, terms), order)
    half = head_dim // 2

    def entry(term: _Term) -> Node | None:
        table, at = term.table, term.table_half
        if at is not None:
            cut = (at, head_dim, 2) if source.is_interleaved else (at * half, (at + 1) * half)
            table = call(aten.slice.Tensor, table, -1, *cut)
        return table if term.sign > 0 else call(aten.neg.default, table)

    # Entry [i, j] is what half i of x adds to half j of the result, doubled to undo the mean.
    entries = call(aten.mul.Scalar, call(aten.cat.default, [entry(t) for t in terms], -1), 2)
    table = _reshaped(graph, entries, *fx.shape(entries)[:-1], 2, 2, half)
    if not source.is_interleaved:
        return by_table(graph, x, rows, table)
    apart = call(aten.transpose.int, _reshaped(graph, x, *rows, half, 2), -1, -2)
    result = _reshaped(graph, by_table(graph, apart, rows, table), *rows, 2, half)
    return _reshaped(graph, call(aten.transpose.int, result, -1, -2), *rows, head_dim)


def by_table(graph: GraphEditor, x: Node, rows: Sequence[int], table: Node) -> Node:
    """x has the elements of [*rows, width], and the table ends in [2, 2, width / 2]."""
    half = fx.shape(table)[-1]
    products = graph.call(aten.mul.Tensor, _reshaped(graph, x, *rows, 2, 1, half), table)
    # XNNPACK's mean drops the two axes before the last. It is thrice as slow on half rows.
    return graph.call(aten.mean.dim, _reshaped(graph, products, *rows, 2, 1, 2 * half), [-3, -2])


def _reshaped(graph: GraphEditor, x: Node, *shape: int) -> Node:
    return graph.call(aten.reshape.default, x, [-1 if fx.is_dynamic(n) else n for n in shape])


# Cases.


@rope.cases
def _rope() -> Iterator[Case]:
    length, nodes = Dim("length", min=1, max=9), {"GlobalAvgPooling2d": 1}
    first, *more = ((randn(2, n, 3, 8), randn(n, 8)) for n in (5, 1, 9))
    yield Case(rotary, first, more=more, dynamic=[{1: length}, {0: length}])
    yield Case(rotary, (randn(1, 5, 3, 8), randn(5, 8)), nodes=nodes, traps=False)

    def interleaved(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return x * angles[:, None].cos() + turned * angles[:, None].sin()

    yield Case(interleaved, first, more=more, dynamic=[{1: length}, {0: length}], traps=False)
