"""Sizes that depend on the data: boolean masks, nonzero, and .item()."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, policy, rewrite
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.analysis.masks import MaskIndex, mask_index_of
from xnnconfigs.configs.samples import Net

aten = torch.ops.aten
_NONZERO = (aten.nonzero.default, aten.nonzero_numpy.default, aten.where.default)


@policy()
def bounded_sizes(node: Node, verdict: Refusal | None) -> Refusal | None:
    """Lets every config take tensors whose unbacked sizes have a proven upper bound."""
    return None if verdict and verdict.cause is Cause.DATA_DEPENDENT_SIZE else verdict


@rewrite(aten.item.default, aten._local_scalar_dense.default, phase="canonicalize")
def constant_items(graph: GraphEditor, node: Node) -> Node | None:
    """Replaces a number that is read from a constant tensor, such as a padding, by its value.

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


@rewrite(*_NONZERO, aten.index.Tensor, aten.masked_select.default, phase="canonicalize")
def nonzero(graph: GraphEditor, node: Node) -> Node | list[Node] | None:
    """Gives nonzero strides that the fallback kernels can slice, and applies a mask in linear time.

        x[:, mask]  ->  x.index_select(1, nonzero(mask))

    The mask may have any rank. The fallback kernel would search it anew for each element.
    """
    x = node.all_input_nodes[0]
    if fx.op(node) is aten.masked_select.default:
        mask = fx.arguments(node)["mask"]
        if fx.shape(mask) != fx.shape(x):
            x = graph.call(aten.where.self, mask, x, x)
            mask = graph.call(aten.expand.default, mask, graph.sizes(x))
        return _masked(graph, node, x, MaskIndex(mask, 0)) if fx.shape(x) else None
    if fx.op(node) is aten.index.Tensor:
        found = mask_index_of(fx.arguments(node)["indices"])
        return _masked(graph, node, x, found) if found else None
    if not fx.shape(x):
        return None
    indices = _places(graph, x, node)
    if fx.op(node) is aten.nonzero.default:
        return graph.call(aten.stack.default, indices, 1)
    return indices


def _masked(graph: GraphEditor, node: Node, x: Node, found: MaskIndex) -> Node:
    mask = found.mask
    if found.rank > 1:
        x = graph.call(aten.flatten.using_ints, x, found.dim, found.dim + found.rank - 1)
        mask = graph.call(aten.reshape.default, mask, [-1])
    return graph.call(aten.index_select.default, x, found.dim, _places(graph, mask, node)[0])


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


# Cases.


def selections(*shape: int) -> dict[str, Any]:
    """Inputs that select some, all, one and none of six rows."""
    first, *more = ((randn(6, *shape), torch.randperm(6) < n) for n in (3, 6, 1, 0, 4))
    return {"inputs": first, "more": more}


@bounded_sizes.cases
def _bounded_sizes() -> Iterator[Case]:
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    yield Case(lambda x, keep: block.requires_grad_(False)(x[keep]), **selections(3, 6, 6))
    yield Case(lambda x, keep: (x[keep] @ x[~keep].T).softmax(-1), **selections(8))

    def scores_outside(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        heads = x[keep].transpose(0, 1)
        return (heads @ heads.mT).cumsum(-1)

    yield Case(scores_outside, may_stay=["cumsum"], **selections(2, 4))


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

    yield Case(lambda x, keep: x[torch.where(keep)[0]].sin(), **selections(8))
    yield Case(pairs, **selections(8))
    yield Case(lambda x, keep: x[keep][x[keep][:, 0] > 0].sin(), **selections(8), delegates=None)


@dynamic_split.cases
def _dynamic_split() -> Iterator[Case]:
    def by_sample(x: torch.Tensor, keep: torch.Tensor) -> Sequence[torch.Tensor]:
        return x[keep].sin().split(keep.view(2, 3).sum(1).tolist())

    yield Case(by_sample, **selections(8))
