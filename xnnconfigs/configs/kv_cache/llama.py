"""ExecuTorch's llama:: attention ops become the ATen ops that they stand for."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.attention.sdpa import SDPA
from xnnconfigs.configs.kv_cache import int8
from xnnconfigs.configs.samples import with_cache
from xnnconfigs.core.dtypes import FLOATS

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_FUNCTIONALIZED = (higher_order.auto_functionalized, higher_order.auto_functionalized_v2)


@rewrite(requires=["kv_cache"], phase="fuse")
def llama_ops(graph: GraphEditor, node: Node) -> Node | list[Node] | None:
    """Lowers ExecuTorch's llama:: ops for attention and cache updates without their kernels.

        sdpa_with_kv_cache(q, k, v, caches, start)  ->  index_put into each cache, then sdpa

    It covers sdpa_with_kv_cache, update_cache, custom_sdpa and custom_quantized_sdpa. Switch it
    off, or `kv_cache`, to keep those ops.
    """
    if str(fx.op(node)) in ("llama.custom_sdpa.default", "llama.custom_quantized_sdpa.default"):
        named = fx.arguments(node)
        if named.get("is_seq_at_dim_2"):
            raise Refusal("its heads come before its positions")
        if "q_scale" in named:
            named |= {name: _dequantized(graph, named, name) for name in ("query", "key", "value")}
        return _attend(graph, named, named["key"], named["value"])
    if fx.op(node) not in _FUNCTIONALIZED:
        return None
    op, named = str(node.args[0]), dict[str, Any](node.kwargs)
    bases = named.get("_all_bases")

    def cache(name: str) -> Node:
        if bases and any(key.startswith(f"_{name}_") and "base_index" not in key for key in named):
            raise Refusal(f"it writes to a view of its {name}")
        return bases[named[f"_{name}_base_index"]] if bases else named[name]

    if op == "llama.update_cache.default":
        written = [_write(graph, cache("cache"), named["value"], named["start_pos"])]
        is_read = any(user.users and user.args[1] == 0 for user in node.users)
        return None if is_read else written * 2  # Its first result is a dummy.
    if op == "llama.sdpa_with_kv_cache.default":
        caches = cache("key_cache"), cache("value_cache")
        written = [
            _write(graph, old, named[name], named["start_pos"])
            for old, name in zip(caches, ("key", "value"), strict=True)
        ]
        ordered = written if not bases or bases[0] is caches[0] else written[::-1]
        return [_attend(graph, named, *written), *ordered]
    return None


def _dequantized(graph: GraphEditor, named: dict[str, Any], name: str) -> Node:
    parts = [named[name], named[f"{name[0]}_zero_point"], named[f"{name[0]}_scale"]]
    if None in parts:
        raise Refusal(f"its {name} has no scales")
    if name == "query":  # The others are widened once they are cut to what is visible.
        parts = [int8.widened(graph, part) for part in parts]
    numbers, zero_points, scales = (graph.cast(part, torch.float32) for part in parts)
    return graph.call(aten.mul.Tensor, graph.call(aten.sub.Tensor, numbers, zero_points), scales)


def _positions(graph: GraphEditor, x: Node, start: int | Node) -> Node:
    return graph.call(aten.add.Scalar, graph.call(aten.arange.default, graph.size(x, 1)), start)


def _write(graph: GraphEditor, cache: Node, values: Node, start: int | Node) -> Node:
    if fx.shape(cache)[0] != fx.shape(values)[0]:
        raise Refusal("it writes to only some of its cache's samples")
    return graph.call(aten.index_copy.default, cache, 1, _positions(graph, values, start), values)


def _attend(graph: GraphEditor, named: dict[str, Any], keys: Node, values: Node) -> Node:
    if fx.dtype(named["query"]) not in FLOATS:
        raise Refusal(f"it works on {fx.dtype(named['query'])}", Cause.DTYPE)
    if named.get("drpout_p"):
        raise Refusal("it has dropout")
    call, q, mask, start = graph.call, named["query"], named.get("attn_mask"), named["start_pos"]
    if mask is None:
        columns = call(aten.arange.default, graph.size(keys, 1))
        last = call(aten.unsqueeze.default, _positions(graph, q, start), 1)
        if not named.get("is_causal"):
            last = call(aten.reshape.default, call(aten.max.default, last), [1, 1])
        mask = call(aten.le.Tensor, columns, last)
    turned = [call(aten.transpose.int, x, 1, 2) for x in (q, keys, values)]
    result = call(SDPA, *turned, mask, scale=named.get("scale"), enable_gqa=True)
    return call(aten.transpose.int, result, 1, 2)


# Cases.


def _custom(fused: bool, m: Any, q: torch.Tensor, k: torch.Tensor, at: torch.Tensor) -> Any:
    start, llama = at.item(), torch.ops.llama
    torch._check(start >= 0)
    if fused:
        return llama.sdpa_with_kv_cache(q, k, -k, m.keys, m.values, start, 2, None, 0, True)
    llama.update_cache(k, m.keys, start)
    llama.update_cache(-k, m.values, start)
    return llama.custom_sdpa(q, m.keys, m.values, start, None, 0, True)


@llama_ops.cases
def _llama_ops() -> Iterator[Case]:
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    first, *more = ((randn(1, 2, 4, 8), randn(1, 2, 2, 8), torch.tensor(n)) for n in (0, 2, 4, 0))
    for fused in (True, False):
        net = with_cache(partial(_custom, fused), torch.zeros, 1, 12, 2, 8)
        yield Case(net, first, more=more, delegates=2, traps=False)
