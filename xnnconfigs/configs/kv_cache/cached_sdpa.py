"""Attention over a cache reads only the positions that it can see."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis import dtypes
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.configs.attention import lowerings, sdpa
from xnnconfigs.configs.attention.call import AttentionCall
from xnnconfigs.configs.attention.mask import bias
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.configs.kv_cache import int8, live_range, slice_pushdown, update
from xnnconfigs.configs.samples import Net, causal_attention, with_cache

aten = torch.ops.aten
_REQUIRED = ("attention", "cached_attention", "cache_codes")
_PLAIN: tuple[int, ...] = (0, 1, 2, 3)


@dataclass(frozen=True)
class _CacheRead:
    """A written cache, as attention sees it."""

    written: Node
    axes: tuple[int, ...]
    length: Node | None  # Set if the model cut the cache itself.

    @property
    def is_plain(self) -> bool:
        return self.axes == _PLAIN and not any(map(fx.is_dynamic, fx.shape(self.written)))


@rewrite(*sdpa.ENDINGS, *fx.WRITES, requires=_REQUIRED, phase="fuse")
def kv_cache(graph: GraphEditor, node: Node) -> Node | None:
    """Lets attention over a KV cache of fixed capacity read only the positions that it can see.

        sdpa(q, k_cache, v_cache, mask)  ->  sdpa(q, k_cache[:n], v_cache[:n], mask[:, :n])

    The cache is written by index_copy, index_put or assignment; `lower` does that in place.
    It may be dequantized as it is read. A sliding window skips old positions.
    A buffer laid out [batch, positions, heads, head_dim] is stored with its heads first.
    """
    if fx.op(node) in fx.WRITES:
        return update.rewritten(graph, node) if update.state_behind(graph, node) else None
    try:
        call = sdpa.parsed(graph, node)
    except Refusal:
        return None  # `attention` says why.
    if call is None:
        return None
    reached = [index for x in (call.k, call.v) for index in slice_pushdown.reached(graph, x, -2)]
    stored = [write for index, _ in reached if (write := update.written_by(index))]
    overlays = [found for index in reached if (found := slice_pushdown.overlay(graph, *index))]
    keys, values = _cache_behind(call.k), _cache_behind(call.v)
    if not (stored or overlays or (keys and values)):
        return None
    try:
        if keys and values and keys.length and keys.length is values.length:
            span = slice_pushdown.Span(keys.length)
        else:
            visible = live_range.shortened(graph, call, [index.index for index in overlays])
            call, span = replace(call, masks=visible.masks), visible.span
        result = _over_span(graph, call, span)
    except Refusal as refusal:
        for state in filter(None, (update.state_behind(graph, write) for write in stored)):
            graph.explain_state(state, refusal.reason)
        raise
    return sdpa.as_result(graph, node, result)


def _over_span(graph: GraphEditor, call: AttentionCall, span: slice_pushdown.Span) -> Node:
    """The masks are already cut to the span, and so are the keys if the model cut them."""
    by_head, keys, values = _can_go_by_head(call), _cache_behind(call.k), _cache_behind(call.v)
    if by_head and not span.start and keys and values and keys.is_plain and values.is_plain:
        rows = [_filled_rows(graph, read.written, span.length) for read in (keys, values)]
        return _by_head(graph, call, *rows)
    if not (keys and keys.length):
        k, v = (slice_pushdown.cut(graph, x, -2, span) for x in (call.k, call.v))
        call = replace(call, k=k, v=v)
    return _by_head(graph, call, [call.k], [call.v]) if by_head else sdpa.attend(graph, call)


def _can_go_by_head(call: AttentionCall) -> bool:
    q, k, v = (fx.shape(x) for x in (call.q, call.k, call.v))
    if len(q) != 4 or call.is_causal or any(map(fx.is_dynamic, (*q[:2], *k[:2], k[3], v[3]))):
        return False
    return q[0] == k[0] == v[0] and k[0] * k[1] <= TUNING.most_heads


def _cache_behind(node: Node) -> _CacheRead | None:
    order, length = _PLAIN, None
    while len(fx.shape(node := fx.skip_copies(node))) == 4:
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        if update.written_by(node):
            return _CacheRead(node, order, length)
        if turn := permutation(node):
            order = tuple(turn[dim] for dim in order)
        elif fx.op(node) is aten.slice.Tensor:
            _, dim, start, end, step = fx.arguments(node).values()
            exact = isinstance(end, Node) and fx.shape(node)[dim] == end.meta["val"].node.expr
            if length or start or step != 1 or dim % 4 != order[2] or not exact:
                return None
            length = end
        elif not dtypes.widens(node):
            return None
        node = source
    return None


def _filled_rows(graph: GraphEditor, cache: Node, length: Node) -> list[Node]:
    """Each head's filled rows are contiguous, so `lower` need not copy them."""
    batch, heads, capacity, head_dim = fx.shape(cache)
    flat = cache.all_input_nodes[0]
    if fx.op(cache) is not aten.reshape.default or fx.shape(flat)[-1] != head_dim:
        flat = graph.call(aten.reshape.default, cache, [-1, head_dim])
    return [
        graph.call(aten.slice.Tensor, flat, 0, start, graph.call(operator.add, length, start))
        for start in range(0, batch * heads * capacity, capacity)
    ]


def _by_head(graph: GraphEditor, call: AttentionCall, keys: list[Node], values: list[Node]) -> Node:
    """Tokens go outside heads, as the linears before and after attention have them."""

    def turned(x: Node) -> Node:
        return graph.call(aten.transpose.int, graph.with_rank(x, 4), 1, 2)

    terms = bias.terms_of(graph, call)
    settings = [turned(term) for term in terms.nodes], terms.steps, float(call.scale), call.cap
    result = graph.fuse(lowerings.cached_attention, turned(call.q), keys, values, *settings)
    return bias.zero_masked_rows(graph, turned(result), terms)


# Cases.


def _cached(window: int, m: Any, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    m.keys.index_copy_(2, at, x[:, :2].sin())
    m.values[:, :, at] = x[:, 2:].cos()
    columns, rows = torch.arange(m.keys.shape[2]), at[:, None]
    mask = (columns <= rows) & (columns > rows - window)
    return F.scaled_dot_product_attention(x, m.keys, m.values, mask, enable_gqa=True)


def _steps(net: Net, **wanted: Any) -> Case:
    spans = (2, 5), (5, 6), (6, 12), (0, 2), (2, 3)
    first, *more = ((randn(1, 4, end - start, 4), torch.arange(start, end)) for start, end in spans)
    count = Dim("count", min=1, max=8)
    return Case(net, first, more=more, dynamic=[{2: count}, {0: count}], delegates=2, **wanted)


@kv_cache.cases
@lowerings.cached_attention.cases
def _kv_cache() -> Iterator[Case]:
    for window in (12, 3):
        yield _steps(with_cache(partial(_cached, window), randn, 1, 2, 12, 4), nodes={"Softmax": 2})
    long = with_cache(partial(_cached, 512), randn, 1, 2, 512, 4)
    yield _steps(long, nodes={"Softmax": 3}, traps=False)  # One is for the first token.


@int8.cache_codes.cases
def _cache_codes() -> Iterator[Case]:
    def quantized(m: Any, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        m.keys[:, :, at] = (x[:, :2] * 16).floor().to(torch.int8)
        m.scales[:, :, at] = x[:, 2:, :, :1] / 16
        keys = m.keys.float() * m.scales
        return causal_attention(x, keys, keys, at)

    keys = torch.zeros(1, 2, 12, 4, dtype=torch.int8)
    yield _steps(Net(quantized, keys=keys, scales=torch.ones(1, 2, 12, 1)), traps=False)
