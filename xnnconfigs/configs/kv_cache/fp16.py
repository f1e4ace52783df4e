"""A float32 cache is stored in float16."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis import matmuls
from xnnconfigs.analysis.axes import PERMUTES
from xnnconfigs.configs.attention import sdpa
from xnnconfigs.configs.kv_cache import update
from xnnconfigs.configs.samples import causal_attention, with_cache

aten = torch.ops.aten
_ON_THE_WAY = (*PERMUTES, aten.narrow.default, aten.repeat_interleave.self_int)


@rewrite(*fx.WRITES, default=False, requires=["kv_cache"], phase="fuse")
def half_cache(graph: GraphEditor, node: Node) -> Node | None:
    """Stores a float32 KV cache in float16, which halves its memory. Off by default.

        sdpa(q, cache.index_put(k))  ->  sdpa(q, half_cache.index_put(k.half()).float())

    The matmuls still sum in float32. A key or value beyond 65,504 becomes infinite.
    """
    cache = fx.skip_copies(node.all_input_nodes[0])
    if not graph.is_state(cache) or fx.dtype(cache) != torch.float32 or not _feeds_attention(node):
        return None
    if not update.is_only_use(graph, node, cache):
        raise Refusal("the model also reads the old cache, or writes it twice")
    if named := fx.op(node) is aten.index_put.default and fx.arguments(node):
        indices, values = named["indices"], named["values"]
    elif index := update.place_of(graph, node):
        indices, values = [*[None] * index.dim, index.index], index.values
    else:
        raise Refusal("its write is not by position")
    if fx.arguments(node).get("accumulate"):
        raise Refusal("its write adds to what is there")
    if not graph.reshape_state(cache, torch.Tensor.half):
        raise Refusal("the caller or another method sees the cache")
    rounded = graph.call(aten._to_copy.default, values, dtype=torch.float16)
    if fx.op(node) is aten.index_copy.default:  # It needs no wrapping of negative positions.
        write = graph.call(aten.index_copy.default, cache, len(indices) - 1, indices[-1], rounded)
    else:
        write = graph.call(aten.index_put.default, cache, indices, rounded)
    graph.set_state(cache, write)
    return graph.call(aten._to_copy.default, write, dtype=torch.float32)


def _feeds_attention(write: Node) -> bool:
    readers = [write]
    for reader in readers:
        for user in reader.users:
            if fx.op(user) is sdpa.SDPA and reader in user.args[1:3]:
                return True
            if (matmul := matmuls.operands(user)) and reader is matmul.right:
                return True
            if fx.op(user) in _ON_THE_WAY or fx.moves_data(user):
                readers.append(user)
    return False


# Cases.


def _cached(m: Any, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    m.keys.index_copy_(2, at, x * 2)
    m.values[:, :, at] = -x
    return causal_attention(x, m.keys, m.values, at)


@half_cache.cases
def _half_cache() -> Iterator[Case]:
    """The keys and values fit in float16, so nothing is rounded."""
    first, *more = ((randn(1, 2, 1, 4).half().float(), torch.tensor([at])) for at in range(3))
    net = with_cache(_cached, torch.zeros, 1, 2, 12, 4)
    yield Case(net, first, more=more, delegates=2, traps=False)
