"""Slices whose length depends on the data, as in `x[mask][:5]`."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial

import sympy
import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, fx, graph_pass
from xnnconfigs.configs.sizes.data_dependent import selections
from xnnconfigs.core.config import NodeRewrite
from xnnconfigs.core.sizes import LEAST_BOUND, Size, data_symbols, shrinks_with, size_of

aten = torch.ops.aten


@graph_pass(aten.slice.Tensor, phase="fuse")
def clamped_slice(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Picks the rows of a slice by number, if its limits may lie outside its axis.

        y[:5]  ->  y[arange(min(len(y), 5))]

    ExecuTorch cannot trace a slice unless it can decide whether the limits are clamped. The length
    becomes a size of its own, and later sizes are computed from that, so that they still cancel.
    """
    return partial(_pick_rows, graph, {})


def _pick_rows(graph: GraphEditor, counts: dict[Size, Node], node: Node) -> Node | None:
    call, (x, dim, start, end, step) = graph.call, fx.arguments(node).values()
    if not _needs_picking(node):
        return None
    size = call(aten.scalar_tensor.default, call(aten.sym_size.int, x, dim), dtype=torch.int64)

    def position(limit: int | Node) -> Node:
        given = call(aten.scalar_tensor.default, limit, dtype=torch.int64)
        wrapped = call(aten.clamp.default, call(aten.add.Tensor, given, size), 0)
        inside = call(aten.minimum.default, given, size)
        return call(aten.where.self, call(aten.lt.Scalar, given, 0), wrapped, inside)

    first, last = position(start or 0), size if end is None else position(end)
    length = fx.shape(node)[dim]
    count = counts.get(length) if fx.is_dynamic(length) else length
    if count is None:
        span = call(aten.add.Scalar, call(aten.sub.Tensor, last, first), step - 1)
        rows = call(aten.div.Scalar_mode, span, step, rounding_mode="floor")
        count = counts[length] = call(aten.item.default, call(aten.clamp.default, rows, 0))
        count.meta.setdefault("custom", node.meta.get("custom", {}))
        graph.promise(count, 0, _longest_slice(fx.size_range(x, fx.shape(x)[dim])[1], start, end))
        if _is_clamped(length):
            _restate_later_sizes(graph, node, length, count)
    steps = call(aten.mul.Scalar, call(aten.arange.default, count), step)
    return call(aten.index_select.default, x, dim, call(aten.add.Tensor, steps, first))


def _needs_picking(node: Node) -> bool:
    x, dim, *_ = fx.arguments(node).values()
    length, whole = fx.shape(node)[dim], fx.shape(x)[dim]
    if node.meta.get("unbacked_bindings"):
        return True
    if length == whole or not fx.data_sizes(node):
        return False
    # Planning takes such a symbol to be at least 1, which would lower the bound of this slice.
    shrinks = (s for s in data_symbols([length]) if shrinks_with(length, s))
    is_clamped = _is_clamped(length) or _is_clamped(whole)
    return is_clamped or any(_sizes_an_inner_axis(node, symbol) for symbol in shrinks)


def _restate_later_sizes(graph: GraphEditor, piece: Node, length: Size, count: Node) -> None:
    """Computes each size that is a multiple of the length, plus a number, from its new node."""
    for node in list(piece.graph.nodes):
        if not isinstance(node.meta.get("val"), torch.SymInt):
            continue
        readers = [user for user in node.users if user > piece and fx.tensors(user)]
        restated = readers and _in_terms_of(graph, size_of(node.meta["val"]), length, count)
        for reader in readers if isinstance(restated, Node) else ():
            reader.replace_input_with(node, restated)


def _in_terms_of(graph: GraphEditor, size: Size, length: Size, count: Node) -> Node | None:
    """Returns a node for `size`, if that is `factor * length + offset`."""
    (own, rest), (other, base) = (sympy.expand(each).as_coeff_Add() for each in (size, length))
    factor = sympy.cancel(rest / base)
    if not factor.is_Integer or factor == 0:
        return None
    offset = int(own - factor * other)
    scaled = count if factor == 1 else graph.call(operator.mul, count, int(factor))
    return graph.call(operator.add, scaled, offset) if offset else scaled


def _sizes_an_inner_axis(node: Node, symbol: sympy.Symbol) -> bool:
    sizes = (size for each in filter(fx.dtype, node.graph.nodes) for size in fx.shape(each)[1:])
    return any(symbol in data_symbols([n]) and not shrinks_with(n, symbol) for n in sizes)


def _is_clamped(size: Size) -> bool:
    """torch has Min and Max classes of its own, beside sympy's."""
    return any(type(part).__name__ in ("Min", "Max") for part in sympy.preorder_traversal(size))


def _longest_slice(size: int | None, start: object, end: object) -> int | None:
    limits = [] if size is None else [size]
    if isinstance(start, int) and start < 0:
        limits.append(-start)
    if isinstance(end, int) and 0 <= end < 2**31:
        limits.append(end)
    return max(min(limits), LEAST_BOUND) if limits else None


# Cases.


@clamped_slice.cases
def _clamped_slice() -> Iterator[Case]:
    def pieces(x: torch.Tensor, keep: torch.Tensor) -> Sequence[torch.Tensor]:
        rows = x[keep]
        return [part.sin() for part in (rows[:2], rows[1:], rows[-2:], rows[-5:-1:2])]

    def padded(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        best = x[keep][:4]
        return F.pad(best.flatten(), (0, (4 - best.shape[0]) * 8)).view(4, 8).sin()

    def streamed(past: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        kept = torch.cat([past, past[6 - min(6, seen.item()) :].sin()])
        return kept[kept.shape[0] - 6 :]

    yield Case(pieces, delegates=None, **selections(8))
    yield Case(padded, delegates=None, **selections(8))
    first, *more = ((randn(6, 8), torch.tensor(n)) for n in (3, 9, 0, -2, -9))
    yield Case(lambda x, n: x[:, : n.item()].sin(), first, more=more)
    yield Case(streamed, first, more=more[:2], delegates=None)
