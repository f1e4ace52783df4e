"""Attention in all its forms becomes one op."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis import dtypes, matmuls
from xnnconfigs.analysis.axes import reshaped_from
from xnnconfigs.configs.attention import decomposed, lowerings
from xnnconfigs.configs.attention.call import AttentionCall
from xnnconfigs.configs.attention.mask import bias, simplify
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default
ENDINGS = (SDPA, *matmuls.ENDINGS)
_REPEATS = (aten.expand.default, aten.repeat.default)
_INTERLEAVE = aten.repeat_interleave.self_int


def parsed(graph: GraphEditor, node: Node) -> AttentionCall | None:
    """The attention that ends in this node, whole or decomposed."""
    call = _from_sdpa(graph, node) if fx.op(node) is SDPA else decomposed.parsed(graph, node)
    if call is None:
        return None
    # The kernels compute in float32 anyway.
    k, v = (dtypes.before_widening(fx.skip_copies(x)) for x in (call.k, call.v))
    if _broadcasts(call.q, k) or _broadcasts(call.q, v):
        raise Refusal("its queries broadcast over its keys")
    fewer_keys, fewer_values = _unrepeated(graph, k), _unrepeated(graph, v)
    if fx.shape(fewer_keys)[:-2] == fx.shape(fewer_values)[:-2]:
        k, v = fewer_keys, fewer_values
    queries, keys, values = map(_heads, (call.q, k, v))
    grouped = not fx.is_dynamic(queries) and not fx.is_dynamic(keys) and queries % keys == 0
    if keys != values or not (queries == keys or grouped):
        raise Refusal(f"it has {queries} query, {keys} key and {values} value heads")
    return replace(call, k=k, v=v)


def _from_sdpa(graph: GraphEditor, node: Node) -> AttentionCall:
    q, k, v, mask, dropout, is_causal, scale, _ = fx.arguments(node).values()
    if dropout:
        raise Refusal("it has dropout", Cause.ARGUMENT, "Call eval() before exporting.")
    q, scale = _with_fixed_scale(graph, q, scale)
    return AttentionCall(
        q, k, v, scale, tuple(simplify.of(graph, mask)), is_causal, zeroes_masked_rows=True
    )


def _heads(x: Node) -> Any:
    return fx.shape(x)[-3] if len(fx.shape(x)) > 2 else 1


def _broadcasts(q: Node, other: Node) -> bool:
    if len(fx.shape(q)) != len(fx.shape(other)) or (_heads(q) == 1 and _heads(other) != 1):
        return True
    pairs = zip(fx.shape(other)[:-3], fx.shape(q), strict=False)
    return any(size not in (1, wanted) for size, wanted in pairs)


def _with_fixed_scale(
    graph: GraphEditor, q: Node, scale: Node | float | None
) -> tuple[Node, float]:
    """A scale that is known only at run time goes into the queries."""
    head_dim = fx.shape(q)[-1]
    if scale is None and not fx.is_dynamic(head_dim):
        return q, head_dim**-0.5
    if isinstance(scale, int | float):
        return q, scale
    factor = graph.call(aten.scalar_tensor.default, scale or graph.size(q, -1), dtype=torch.float32)
    if scale is None:
        factor = graph.call(aten.rsqrt.default, factor)
    return graph.call(aten.mul.Tensor, graph.cast(q, torch.float32), factor), 1.0


def _unrepeated(graph: GraphEditor, x: Node) -> Node:
    """Keys or values before each head was repeated in place, if they were."""
    x, shape = fx.skip_copies(x), fx.shape(x)
    if len(shape) < 3 or fx.op(x) not in (*_REPEATS, _INTERLEAVE, aten.reshape.default):
        return x
    source, batch, matrix = fx.skip_copies(x.all_input_nodes[0]), shape[:-3], shape[-2:]
    if named := match.call(x, _INTERLEAVE):
        return source if named["dim"] in (-3, len(batch)) else x
    if fx.op(x) in _REPEATS:
        return source if fx.shape(source) == (*batch, 1, *matrix) else x
    # [heads, 1, rows, width] is repeated along its second axis alone, and then flattened.
    if fx.op(source) not in _REPEATS or len(fx.shape(source)) != len(shape) + 1:
        return x
    single, (heads, group) = source.all_input_nodes[0], fx.shape(source)[-4:-2]
    if [fx.shape(single), fx.shape(source)] != [(*batch, heads, n, *matrix) for n in (1, group)]:
        return x
    original = reshaped_from(single, (*batch, heads, *matrix))
    return original or graph.call(aten.squeeze.dim, single, -3)


def attend(graph: GraphEditor, call: AttentionCall) -> Node:
    terms = bias.terms_of(graph, call)
    settings = terms.nodes, terms.steps, float(call.scale), call.cap
    result = graph.fuse(lowerings.tiled_attention, call.q, call.k, call.v, *settings)
    return bias.zero_masked_rows(graph, result, terms)


def as_result(graph: GraphEditor, node: Node, result: Node) -> Node:
    if matmul := matmuls.operands(node):
        if len(fx.shape(result)) > len(fx.shape(node)):
            result = graph.call(aten.flatten.using_ints, result, 0, 1)
        result = matmuls.permuted(graph, result, matmul.result_axes)
    result = graph.cast(result, fx.dtype(node))
    graph.name_helpers("attention_helpers")
    return result


@rewrite(*ENDINGS, requires=["tiled_attention"], phase="fuse")
def attention(graph: GraphEditor, node: Node) -> Node | None:
    """Delegates attention, written as SDPA or as two matmuls and a softmax.

        softmax(q @ k.mT * scale + mask) @ v  ->  tiled_attention(q, k, v, mask, scale)

    Every mask and every form of grouped heads is supported. The decomposed form may have scales, a
    soft cap, biases, masked_fill or where, sinks and upcasts. Layers share the work on their mask.
    Attention with dropout is not delegated.
    """
    call = parsed(graph, node)
    return as_result(graph, node, attend(graph, call)) if call else None


# Cases.


def _qkv(queries: int = 4, keys: int = 6, heads: int = 2, batch: int = 2) -> tuple[Tensor, ...]:
    return randn(batch, 4, queries, 8), randn(batch, heads, keys, 8), randn(batch, heads, keys, 5)


@attention.cases
def _attention() -> Iterator[Case]:
    def interleaved(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v)

    def expanded(q: Tensor, *kv: Tensor) -> Tensor:
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in kv)
        return F.scaled_dot_product_attention(q, k, v, scale=0.7)

    grouped = partial(F.scaled_dot_product_attention, enable_gqa=True)
    keep = randn(4, 6) > 0
    keep[2] = False
    lowest = torch.zeros(4, 6).masked_fill(~keep, torch.finfo(torch.float32).min)
    hidden = [lowest, lowest * 2, lowest.masked_fill(randn(4, 6) > 0.5, -torch.inf)]
    yield Case(lambda x: F.scaled_dot_product_attention(x, x, x), randn(2, 3, 4, 8))
    yield Case(interleaved, _qkv(), nodes={"Softmax": 2})
    yield Case(expanded, _qkv(), nodes={"Softmax": 2})
    yield Case(grouped, (*_qkv(), keep))
    yield Case(grouped, (*_qkv(), randn(2, 4, 1, 6) > 0))
    yield Case(grouped, (*_qkv(), lowest), more=[(*_qkv(), mask) for mask in hidden], traps=False)
    sizes = [{0: Dim("batch", min=1, max=4), 2: Dim(n, min=1, max=16)} for n in ("q", "k", "k")]
    more = [_qkv(16, 3, batch=4), _qkv(1, 9, batch=1)]
    yield Case(partial(grouped, is_causal=True), _qkv(), more=more, dynamic=sizes)
    widths = varying((2, 3, 4, 8), (2, 3, 4, 5), (2, 3, 4, 2))
    yield Case(lambda x: grouped(x, x, x), may_stay=["scalar_tensor"], **widths)

    def capped(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        scores = (q @ k.mT / 3).tanh() * 5
        return scores.masked_fill(~keep, -1e9).softmax(-1) @ v

    yield Case(capped, (*_qkv(heads=4), keep))


@lowerings.tiled_attention.cases
def _tiled_attention() -> Iterator[Case]:
    long = (*(randn(1, 2, 2600, 8) for _ in "qkv"), randn(2600, 2600))
    yield Case(F.scaled_dot_product_attention, long, nodes={"Softmax": 4}, traps=False)
