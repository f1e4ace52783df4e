"""Rotary position embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.analysis.graph import nearby

aten = torch.ops.aten
_ENDINGS = (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default, aten.cat.default)
_STEPS = (*_ENDINGS, aten.mul.Tensor, aten.neg.default, aten.roll.default)
_CUTS = (aten.slice.Tensor, aten.roll.default)
_MOST_STEPS = 16


@dataclass(frozen=True)
class _Term:
    """`sign * (one half of x) * (one half of a table)`."""

    half: int
    sign: int = 1
    table: Node | None = None
    table_half: int | None = None  # None for a table that is half as wide as x.


@rewrite(*_ENDINGS, requires=["reduce"], phase="fuse")
def rope(graph: GraphEditor, node: Node) -> Node | None:
    """RoPE becomes one multiplication with a table that all layers share, and one mean.

        x * cos + cat(-x2, x1) * sin                  ->  mean(x * table)
        cat(x1 * cos - x2 * sin, x2 * cos + x1 * sin)  ->  the same

    With two dynamic axes, or in float16, it is lowered as it is written.
    """
    shape = fx.shape(node) if fx.dtype(node) in (torch.float32, torch.bfloat16) else ()
    if not 0 < len(shape) <= 4 or sum(map(fx.is_dynamic, shape)) > 1 or fx.data_sizes(node):
        return None
    if fx.is_dynamic(shape[-1]) or shape[-1] % 2:
        return None
    for x in _halved_behind(node):
        halves = [_terms(node, half, x) or [] for half in (0, 1)]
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
        return _rotated(graph, x, by_source)
    return None


def _halved_behind(node: Node) -> list[Node]:
    """The tensors of the node's shape that are cut or rolled on the way to it."""
    cuts = (n.all_input_nodes[0] for n in nearby(node, _STEPS, _MOST_STEPS) if fx.op(n) in _CUTS)
    return [x for x in dict.fromkeys(cuts) if fx.shape(x) == fx.shape(node)]


def _terms(node: object, half: int | None, x: Node, depth: int = 0) -> list[_Term] | None:
    """One half of a tensor as a sum of terms. With None, all of one that is half as wide as x."""
    *rows, width = fx.shape(x)
    if not isinstance(node, Node) or fx.dtype(node) != fx.dtype(x) or depth > _MOST_STEPS // 2:
        return None
    if fx.shape(node) != (*rows, width // 2 if half is None else width):
        return None
    if node is x and half is not None:
        return [_Term(half)]
    op, inner = fx.op(node), partial(_terms, x=x, depth=depth + 1)
    if op is aten.slice.Tensor and node.args[0] is x and half is None:
        start, step = (fx.arguments(node)[name] for name in ("start", "step"))
        return [_Term(int(start > 0))] if start in (0, width // 2) and step == 1 else None
    if op not in _STEPS:
        return None
    first, *rest = fx.arguments(node).values()
    if op is aten.cat.default:
        is_pair = half is not None and len(first) == 2 and rest == [len(rows)]
        return inner(first[half], None) if is_pair else None
    if op is aten.roll.default:
        swaps = [abs(n) for n in rest[0]] == [width // 2] and rest[1] in ([-1], [len(rows)])
        return inner(first, 1 - half) if swaps and half is not None else None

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


def _rotated(graph: GraphEditor, x: Node, terms: list[_Term]) -> Node:
    call, (*rows, width) = graph.call, fx.shape(x)
    order = permutation(x)
    if order and order[-1] == len(rows):  # Turning the tables once spares each layer a node.
        back = [order.index(dim) for dim in range(len(order))]
        tables = (graph.with_rank(term.table, len(order)) for term in terms if term.table)
        turned = [call(aten.permute.default, table, back) for table in tables]
        terms = [replace(term, table=table) for term, table in zip(terms, turned, strict=True)]
        return call(aten.permute.default, _rotated(graph, x.all_input_nodes[0], terms), order)
    half = width // 2

    def reshaped(node: Node, *sizes: int) -> Node:
        return call(aten.reshape.default, node, _inferring([*fx.shape(node)[:-1], *sizes]))

    def entry(term: _Term) -> Node | None:
        table, start = term.table, (term.table_half or 0) * half
        if term.table_half is not None:
            table = call(aten.slice.Tensor, table, -1, start, start + half)
        return table if term.sign > 0 else call(aten.neg.default, table)

    # Entry [i, j] is what half i of x adds to half j of the result, doubled to undo the mean.
    entries = call(aten.cat.default, [entry(term) for term in terms], -1)
    table = reshaped(call(aten.mul.Scalar, entries, 2), 2, 2, half)
    products = call(aten.mul.Tensor, reshaped(x, 2, 1, half), table)
    # XNNPACK's mean drops the two axes before the last. It is thrice as slow on half rows.
    products = call(aten.reshape.default, products, _inferring([*rows, 2, 1, width]))
    return call(aten.mean.dim, products, [-3, -2])


def _inferring(shape: Sequence[int]) -> list[int]:
    return [-1 if fx.is_dynamic(size) else size for size in shape]


# Cases.


@rope.cases
def _rope() -> Iterator[Case]:
    def rotary(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x.transpose(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    length = Dim("length", min=1, max=9)
    first, *more = ((randn(2, n, 3, 8), randn(n, 8)) for n in (5, 1, 9))
    yield Case(rotary, first, more=more, dynamic=[{1: length}, {0: length}])
    yield Case(
        rotary, (randn(1, 5, 3, 8), randn(5, 8)), nodes={"GlobalAvgPooling2d": 1}, traps=False
    )
