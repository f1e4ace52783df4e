"""Attention over a cache reads only the filled positions."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.attention import kernels, masks, prefix, sdpa, writes

aten = torch.ops.aten
_PLAIN: tuple[int, ...] = (0, 1, 2, 3)
_MOST_HEADS = 128


@dataclass(frozen=True)
class _CacheRead:
    """A written cache, as attention sees it."""

    written: Node
    axes: tuple[int, ...]
    length: Node | None  # Set if the model cut the cache itself.


@rewrite(sdpa.SDPA, *writes.WRITES, requires=["attention", "cached_attention"])
def kv_cache(graph: GraphEditor, node: Node) -> Node | None:
    """A step over a cache of fixed capacity costs by its filled length, under any mask.

    The cache is written by index_copy, index_put or assignment; `lower` does that in place.
    A buffer laid out [batch, positions, heads, width] is stored with its heads first.
    """
    if fx.op(node) is not sdpa.SDPA:
        return writes.rewritten(graph, node) if writes.state_behind(graph, node) else None
    call = sdpa.parsed(graph, node)
    keys, values = _cache_behind(call.k), _cache_behind(call.v)
    if call.is_causal or not keys or not values:
        return None
    if (keys.axes, keys.length) != (values.axes, values.length):
        raise Refusal("its keys and values are stored or cut differently")
    capacity, length = fx.shape(keys.written)[keys.axes[2]], keys.length
    if fx.is_dynamic(capacity):
        raise Refusal("its cache has no fixed capacity", Cause.DYNAMIC_SHAPE)
    if length is None:
        if not call.mask or fx.shape(call.mask)[-1:] != (capacity,):
            return None
        length, call.mask = prefix.shortened(graph, call.mask, capacity)
    if _can_go_by_head(call.q, keys, values):
        return _by_head(graph, call, keys.written, values.written, length)
    k, v = (_filled_part(graph, read, length) for read in (keys, values))
    return sdpa.attend(graph, replace(call, k=k, v=v))


def _can_go_by_head(q: Node, keys: _CacheRead, values: _CacheRead) -> bool:
    key_shape, value_shape = fx.shape(keys.written), fx.shape(values.written)
    if keys.axes != _PLAIN or any(map(fx.is_dynamic, (*key_shape, *value_shape, *fx.shape(q)[:2]))):
        return False
    batch, heads = key_shape[:2]
    return batch * heads <= _MOST_HEADS and fx.shape(q)[0] == value_shape[0] == batch


def _filled_part(graph: GraphEditor, read: _CacheRead, length: Node) -> Node:
    filled = graph.call(aten.slice.Tensor, read.written, read.axes[2], 0, length)
    return graph.call(aten.permute.default, filled, read.axes)


def _cache_behind(node: Node) -> _CacheRead | None:
    order, length = _PLAIN, None
    while len(fx.shape(node := fx.skip_copies(node))) == 4:
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        flat = fx.op(node) is aten.reshape.default and len(fx.shape(source)) == 2
        if fx.op(source if flat else node) in (*writes.WRITES, aten.scatter.src):
            return _CacheRead(node, order, length)
        if turn := writes.axes(node):
            order = tuple(turn[dim] for dim in order)
        elif fx.op(node) is aten.slice.Tensor and fx.shape(node) != fx.shape(source):
            _, dim, start, end, step = fx.arguments(node).values()
            exact = isinstance(end, Node) and fx.shape(node)[dim] == end.meta["val"].node.expr
            if length or start or step != 1 or dim % 4 != order[2] or not exact:
                return None
            length = end
        elif fx.op(node) is not aten.slice.Tensor and not _widens(node):
            return None
        node = source
    return None


def _widens(node: Node) -> bool:
    if fx.op(node) is not aten._to_copy.default or fx.dtype(node) != torch.float32:
        return False
    return fx.dtype(node.all_input_nodes[0]) in (torch.float16, torch.bfloat16)


def _filled_rows(graph: GraphEditor, cache: Node, length: Node) -> list[Node]:
    """Each head's filled rows are contiguous, so `lower` need not copy them."""
    batch, heads, capacity, width = fx.shape(cache)
    flat = cache.all_input_nodes[0]
    if fx.op(cache) is not aten.reshape.default or fx.shape(flat)[-1] != width:
        flat = graph.call(aten.reshape.default, cache, [-1, width])
    return [
        graph.call(aten.slice.Tensor, flat, 0, start, graph.call(operator.add, length, start))
        for start in range(0, batch * heads * capacity, capacity)
    ]


def _by_head(graph: GraphEditor, call: sdpa.Call, keys: Node, values: Node, length: Node) -> Node:
    """The query heads of a group become rows of one product, so each key is read once."""
    (batch, queries, _, width), heads = fx.shape(call.q), fx.shape(keys)[1]
    bias = masks.bias_of(graph, call.mask)
    scores = bias.scores
    if scores and queries > heads:
        scores = _folded(graph, scores, call.q, heads)
    q = graph.call(aten.reshape.default, call.q, [batch, heads, -1, width])
    filled = [_filled_rows(graph, cache, length) for cache in (keys, values)]
    result = graph.fuse(kernels.cached_attention, q, *filled, scores, call.scale)
    result = graph.call(aten.reshape.default, result, [batch, queries, -1, fx.shape(values)[-1]])
    return masks.zero_hidden_rows(graph, result, bias)


def _folded(graph: GraphEditor, bias: Node, q: Node, heads: int) -> Node:
    """The bias, for queries whose groups are folded into rows."""
    group = fx.shape(q)[1] // heads
    if set(fx.shape(bias)[-3:-1]) <= {1}:
        return bias
    if set(fx.shape(bias)[-3:-2]) <= {1}:
        return graph.call(aten.cat.default, [bias] * group, -2)
    bias = writes.with_rank(graph, bias, 4)
    bias = graph.call(aten.expand.default, bias, [-1, -1, graph.size(q, 2), -1])
    each = [graph.call(aten.slice.Tensor, bias, 1, n, n + 1) for n in range(heads * group)]
    groups = [
        graph.call(aten.cat.default, each[n : n + group], 2) for n in range(0, len(each), group)
    ]
    return graph.call(aten.cat.default, groups, 1)


# Cases.


class _Cached(nn.Module):
    def __init__(self, window: int = 12) -> None:
        super().__init__()
        self.window = window
        self.keys, self.values = (nn.Buffer(randn(1, 2, 12, 4)) for _ in "kv")

    def forward(self, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        self.keys.index_copy_(2, at, x[:, :2].sin())
        self.values[:, :, at] = x[:, 2:].cos()
        columns, rows = torch.arange(12), at[:, None]
        mask = (columns <= rows) & (columns > rows - self.window)
        return F.scaled_dot_product_attention(x, self.keys, self.values, mask, enable_gqa=True)


def _steps() -> dict[str, Any]:
    spans = (2, 5), (5, 6), (6, 12), (0, 2), (2, 3)
    first, *more = ((randn(1, 4, end - start, 4), torch.arange(start, end)) for start, end in spans)
    count = Dim("count", min=1, max=8)
    return {"inputs": first, "more": more, "dynamic": [{2: count}, {0: count}], "delegates": 2}


@kv_cache.cases
def _kv_cache() -> Iterator[Case]:
    yield Case(_Cached(), **_steps())
    yield Case(_Cached(window=3), **_steps())


@kernels.cached_attention.cases
def _cached_attention() -> Iterator[Case]:
    yield Case(_Cached(), nodes={"Softmax": 2}, **_steps())
