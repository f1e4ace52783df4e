"""Sizes that depend on the data: boolean masks, nonzero, and .item()."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, policy, rewrite
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.configs.samples import Net
from xnnconfigs.core.sizes import LEAST_BOUND, data_symbols, shrinks_with

aten = torch.ops.aten
_NONZERO = (aten.nonzero.default, aten.nonzero_numpy.default, aten.where.default)


@policy()
def bounded_sizes(node: Node, verdict: Refusal | None) -> Refusal | None:
    """Lets every config take tensors whose data-dependent sizes have a proven upper bound."""
    return None if verdict and verdict.cause is Cause.DATA_DEPENDENT_SIZE else verdict


@rewrite(aten.item.default, aten._local_scalar_dense.default, phase="canonicalize")
def constant_items(graph: GraphEditor, node: Node) -> Node | None:
    """A number that is read from a constant tensor, such as a padding in a buffer, is fixed.

    pad(x, [left.item(), 0])  ->  pad(x, [6, 0])
    """
    data = None if is_result(node) else contents(graph, node.args[0])
    if data is None:
        return None
    graph.inline(node, data.item())
    return node


@rewrite(phase="canonicalize")
def size_bounds(graph: GraphEditor, node: Node) -> Node | None:
    """Applies the partitioner's `size_bounds`. A size past its bound is an error at run time."""
    bounded = None
    for symbol in node.meta.get("unbacked_bindings") or ():
        limit = graph.size_bound(fx.origin(node, symbol)[0], fx.size_range(node, symbol)[1])
        if limit is not None:
            graph.promise(node, most=limit, symbol=symbol)
            bounded = node
    return bounded


@rewrite(*_NONZERO, aten.index.Tensor, aten.index_select.default, phase="canonicalize")
def nonzero(graph: GraphEditor, node: Node) -> Node | list[Node] | None:
    """nonzero gets strides that the fallback kernels can slice, and `x[mask]` copies whole rows.

    x[mask]  ->  the rows of x at nonzero(mask)
    """
    x = node.all_input_nodes[0]
    if fx.op(node) is aten.index_select.default:
        _, dim, rows = fx.arguments(node).values()
        may_be_empty = fx.shape(x) and data_symbols([fx.shape(x)[dim]]) and fx.shape(rows)
        return _picked(graph, x, dim, rows) if may_be_empty else None
    if fx.op(node) is aten.index.Tensor:
        mask, *others = fx.arguments(node)["indices"]
        if others or mask is None or fx.dtype(mask) != torch.bool or len(fx.shape(mask)) != 1:
            return None
        return _picked(graph, x, 0, _places(graph, mask, node)[0])
    if not fx.shape(x):
        return None
    indices = _places(graph, x, node)
    if fx.op(node) is aten.nonzero.default:
        return graph.call(aten.stack.default, indices, 1)
    return indices


def _places(graph: GraphEditor, mask: Node, maker: Node) -> list[Node]:
    """For each axis, the coordinates of the elements that are not zero."""
    found = graph.call(aten.nonzero.default, graph.call(aten.reshape.default, mask, [-1]))
    found.meta.setdefault("custom", maker.meta.get("custom", {}))
    rest, indices = graph.call(aten.reshape.default, found, [-1]), []
    for dim in range(len(fx.shape(mask)) - 1, 0, -1):
        size = graph.size(mask, dim)
        indices.append(graph.call(aten.remainder.Scalar, rest, size))
        rest = graph.call(aten.div.Scalar_mode, rest, size, rounding_mode="floor")
    return [rest, *reversed(indices)]


@rewrite(aten.split_with_sizes.default, aten.split.Tensor, phase="canonicalize")
def dynamic_split(graph: GraphEditor, node: Node) -> list[Node] | None:
    """A split of a tensor with dynamic sizes becomes slices.

        x.split([a, b])  ->  x[:a], x[a : a + b]

    The edge verifier fails on a data-dependent split, and fixes the first size of a dynamic one.
    """
    x, sizes, dim = fx.arguments(node).values()
    count, start, parts = len(fx.tensors(node)), 0, []
    if not any(map(fx.is_dynamic, fx.shape(x))) and len(node.all_input_nodes) == 1:
        return None
    if count == 1:
        return [x]
    for index in range(count):
        size = sizes[index] if isinstance(sizes, list | tuple) else sizes
        symbolic = isinstance(start, Node) or isinstance(size, Node)
        end: Any = graph.call(operator.add, start, size) if symbolic else start + size
        if symbolic and size is not sizes:  # narrow's result has exactly this size.
            parts.append(graph.call(aten.narrow.default, x, dim, start, size))
        else:
            parts.append(graph.call(aten.slice.Tensor, x, dim, start, end))
        start = end
    return parts


@rewrite(aten.slice.Tensor, phase="fuse")
def clamped_slice(graph: GraphEditor, node: Node) -> Node | None:
    """A slice whose limits may lie outside its axis, as in `x[mask][:5]`, picks its rows by number.

        y[:5]  ->  y[arange(min(len(y), 5))]

    ExecuTorch cannot trace a slice unless it can decide whether the limits are clamped.
    """
    call, (x, dim, start, end, step) = graph.call, fx.arguments(node).values()
    length = fx.shape(node)[dim]
    clamps = fx.data_sizes(node) and length != fx.shape(x)[dim] and _is_clamped(length)
    # Planning takes such a symbol to be at least 1, which would lower the bound of this slice.
    clamps = clamps or any(
        shrinks_with(length, symbol) and _sizes_an_inner_axis(node, symbol)
        for symbol in data_symbols([length])
        if length != fx.shape(x)[dim]
    )
    if not clamps and not node.meta.get("unbacked_bindings"):
        return None
    size = call(aten.scalar_tensor.default, call(aten.sym_size.int, x, dim), dtype=torch.int64)

    def position(limit: int | Node) -> Node:
        given = call(aten.scalar_tensor.default, limit, dtype=torch.int64)
        wrapped = call(aten.clamp.default, call(aten.add.Tensor, given, size), 0)
        inside = call(aten.minimum.default, given, size)
        return call(aten.where.self, call(aten.lt.Scalar, given, 0), wrapped, inside)

    first, last = position(start or 0), size if end is None else position(end)

    def counted() -> Node:
        span = call(aten.add.Scalar, call(aten.sub.Tensor, last, first), step - 1)
        rows = call(aten.div.Scalar_mode, span, step, rounding_mode="floor")
        count = call(aten.item.default, call(aten.clamp.default, rows, 0))
        count.meta.setdefault("custom", node.meta.get("custom", {}))
        graph.promise(count, 0, _longest_slice(fx.size_range(x, fx.shape(x)[dim])[1], start, end))
        return count

    count = graph.once(("count", length), counted) if fx.is_dynamic(length) else length
    steps = call(aten.arange.default, count)
    return _picked(graph, x, dim, call(aten.add.Tensor, call(aten.mul.Scalar, steps, step), first))


def _sizes_an_inner_axis(node: Node, symbol: sympy.Symbol) -> bool:
    sizes = (size for each in filter(fx.dtype, node.graph.nodes) for size in fx.shape(each)[1:])
    return any(symbol in data_symbols([n]) and not shrinks_with(n, symbol) for n in sizes)


def _is_clamped(size: sympy.Expr) -> bool:
    """torch has Min and Max classes of its own, beside sympy's."""
    return any(type(part).__name__ in ("Min", "Max") for part in sympy.preorder_traversal(size))


def _picked(graph: GraphEditor, x: Node, dim: int, rows: Node) -> Node:
    """index_select is the faster kernel, but it fails on an empty axis."""
    if fx.size_range(x, fx.shape(x)[dim])[0] > 0:
        return graph.call(aten.index_select.default, x, dim, rows)
    return graph.call(aten.index.Tensor, x, [*[None] * (dim % len(fx.shape(x))), rows])


def _longest_slice(size: int | None, start: object, end: object) -> int | None:
    limits = [] if size is None else [size]
    if isinstance(start, int) and start < 0:
        limits.append(-start)
    if isinstance(end, int) and 0 <= end < 2**31:
        limits.append(end)
    return max(min(limits), LEAST_BOUND) if limits else None


# Cases.


def _selections(*shape: int) -> dict[str, Any]:
    """Inputs that select some, all, one and none of six rows."""
    first, *more = ((randn(6, *shape), torch.randperm(6) < n) for n in (3, 6, 1, 0, 4))
    return {"inputs": first, "more": more}


@bounded_sizes.cases
def _bounded_sizes() -> Iterator[Case]:
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    yield Case(lambda x, keep: block.requires_grad_(False)(x[keep]), **_selections(3, 6, 6))
    yield Case(lambda x, keep: (x[keep] @ x[~keep].T).softmax(-1), **_selections(8))

    def scores_outside(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        heads = x[keep].transpose(0, 1)
        return (heads @ heads.mT).cumsum(-1)

    yield Case(scores_outside, may_stay=["cumsum"], **_selections(2, 4))


@constant_items.cases
def _constant_items() -> Iterator[Case]:
    def padded(m: Any, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(x.sin(), (m.left, (m.left * 2 - 1).item() // 2)) * m.gain.item()

    yield Case(Net(padded, left=torch.tensor(3), gain=torch.tensor(0.5)), randn(2, 4, 6))


@size_bounds.cases
def _size_bounds() -> Iterator[Case]:
    def ramp(x: torch.Tensor, n: torch.Tensor) -> torch.Tensor:
        return torch.arange(n.item(), dtype=torch.float32)[:, None] * x

    first, *more = ((randn(4), torch.tensor(n)) for n in (3, 9, 0))
    yield Case(ramp, first, more=more, options={"size_bounds": 9}, may_stay=["arange"], traps=False)


@nonzero.cases
def _nonzero() -> Iterator[Case]:
    def pairs(x: torch.Tensor, keep: torch.Tensor) -> Sequence[torch.Tensor]:
        found = (keep[:, None] & (x > 0)).nonzero()
        return x[found[:, 0], found[:, 1]].sin(), found

    yield Case(lambda x, keep: x[torch.where(keep)[0]].sin(), **_selections(8))
    yield Case(pairs, **_selections(8))
    yield Case(lambda x, keep: x[keep][x[keep][:, 0] > 0].sin(), **_selections(8), delegates=None)


@dynamic_split.cases
def _dynamic_split() -> Iterator[Case]:
    def by_sample(x: torch.Tensor, keep: torch.Tensor) -> Sequence[torch.Tensor]:
        return x[keep].sin().split(keep.view(2, 3).sum(1).tolist())

    yield Case(by_sample, **_selections(8))


@clamped_slice.cases
def _clamped_slice() -> Iterator[Case]:
    def pieces(x: torch.Tensor, keep: torch.Tensor) -> Sequence[torch.Tensor]:
        rows = x[keep]
        return [part.sin() for part in (rows[:2], rows[1:], rows[-2:], rows[-5:-1:2])]

    yield Case(pieces, delegates=None, **_selections(8))
    first, *more = ((randn(6, 8), torch.tensor(n)) for n in (3, 9, 0, -2, -9))
    yield Case(lambda x, n: x[:, : n.item()].sin(), first, more=more)
