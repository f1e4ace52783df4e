"""Rotary position embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.axes import permutation, reshaped_from
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.analysis.graph import behind, nearby
from xnnconfigs.core.sizes import dynamic_count

aten = torch.ops.aten
_ENDINGS = (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default, aten.cat.default)
_STEPS = (*_ENDINGS, aten.mul.Tensor, aten.neg.default, aten.roll.default)
_INSIDE = (aten.slice.Tensor, aten.reshape.default, aten.mul.Tensor)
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
    if not 0 < len(shape) <= 4 or dynamic_count(shape) > 1 or fx.data_sizes(node):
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

    def entry(term: _Term) -> Node | None:
        table, start = term.table, (term.table_half or 0) * half
        if term.table_half is not None:
            table = call(aten.slice.Tensor, table, -1, start, start + half)
        return table if term.sign > 0 else call(aten.neg.default, table)

    # Entry [i, j] is what half i of x adds to half j of the result, doubled to undo the mean.
    entries = call(aten.mul.Scalar, call(aten.cat.default, [entry(t) for t in terms], -1), 2)
    table = _reshaped(graph, entries, *fx.shape(entries)[:-1], 2, 2, half)
    return _by_table(graph, x, rows, table)


def _by_table(graph: GraphEditor, x: Node, rows: Sequence[int], table: Node) -> Node:
    half = fx.shape(table)[-1]
    products = graph.call(aten.mul.Tensor, _reshaped(graph, x, *rows, 2, 1, half), table)
    # XNNPACK's mean drops the two axes before the last. It is thrice as slow on half rows.
    return graph.call(aten.mean.dim, _reshaped(graph, products, *rows, 2, 1, 2 * half), [-3, -2])


def _reshaped(graph: GraphEditor, x: Node, *shape: int) -> Node:
    return graph.call(aten.reshape.default, x, [-1 if fx.is_dynamic(n) else n for n in shape])


@dataclass(frozen=True)
class _Rotation:
    """What `rope` made of the heads in `whole[..., start:end]`."""

    result: Node
    whole: Node
    start: int
    end: int
    table: Node


@rewrite(aten.mean.dim, phase="clean-up")
def merged_rope(graph: GraphEditor, node: Node) -> Node | None:
    """Queries and keys that lie side by side, as after `merged_linears`, are rotated at once.

    rope(qkv[..., :a]), rope(qkv[..., a:b])  ->  the heads of rope(qkv[..., :b])
    """
    own = _rotation_of(node)
    if not own or not node.users:
        return None
    readers = behind(own.whole, lambda n: n.users if n is own.whole or fx.op(n) in _INSIDE else ())
    later = (_rotation_of(n) for n in readers if n > node and n.users)
    for other in (r for r in later if r and (r.whole, r.table) == (own.whole, own.table)):
        first, second = sorted((own, other), key=lambda rotation: rotation.start)
        if first.end == second.start:
            *rows, heads, _ = fx.shape(first.result)
            count = heads + fx.shape(second.result)[-2]
            x = graph.call(aten.slice.Tensor, own.whole, -1, first.start, second.end)
            both = _by_table(graph, x, [*rows, count], own.table)
            graph.replace(first.result, graph.call(aten.slice.Tensor, both, -2, 0, heads))
            graph.replace(second.result, graph.call(aten.slice.Tensor, both, -2, heads, count))
            return node
    return None


def _rotation_of(node: Node) -> _Rotation | None:
    mean = match.call(node, aten.mean.dim)
    if not mean or mean["dim"] != [-3, -2] or mean["dtype"] or len(fx.shape(node)) < 2:
        return None
    *rows, heads, width = fx.shape(node)
    if fx.shape(mean["self"]) != (*rows, heads, 2, 1, width) or dynamic_count(rows) > 1:
        return None
    for x, table in match.product(reshaped_from(mean["self"], (*rows, heads, 2, 2, width // 2))):
        if not is_float(x) or fx.shape(x) != (*rows, heads, 2, 1, width // 2):
            continue
        part = match.call(reshaped_from(x, (*rows, heads * width)), aten.slice.Tensor)
        is_shared = is_float(table) and fx.shape(table)[-4:] == (1, 2, 2, width // 2)
        if part and is_shared and part["dim"] in (-1, len(rows)) and part["step"] == 1:
            is_fixed = all(isinstance(part[name], int) for name in ("start", "end"))
            if is_fixed and part["start"] >= 0 and part["end"] - part["start"] == heads * width:
                return _Rotation(node, part["self"], part["start"], part["end"], table)
    return None


# Cases.


def _rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    x = x.transpose(1, 2)
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


@rope.cases
def _rope() -> Iterator[Case]:
    def rotary(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        return _rotary(x, angles.cos(), angles.sin())

    length, nodes = Dim("length", min=1, max=9), {"GlobalAvgPooling2d": 1}
    first, *more = ((randn(2, n, 3, 8), randn(n, 8)) for n in (5, 1, 9))
    yield Case(rotary, first, more=more, dynamic=[{1: length}, {0: length}])
    yield Case(rotary, (randn(1, 5, 3, 8), randn(5, 8)), nodes=nodes, traps=False)


@merged_rope.cases
def _merged_rope() -> Iterator[Case]:
    def rotary(qkv: torch.Tensor, angles: torch.Tensor) -> list[torch.Tensor]:
        q, k, _ = (x.unflatten(-1, (-1, 8)) for x in qkv.split([32, 16, 16], -1))
        return [_rotary(x, angles.cos(), angles.sin()) for x in (q, k)]

    yield Case(rotary, (randn(1, 5, 64), randn(5, 8)), nodes={"GlobalAvgPooling2d": 1}, traps=False)
