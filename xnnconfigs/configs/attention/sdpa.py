"""scaled_dot_product_attention in all its forms becomes one op."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.attention import kernels, masks
from xnnconfigs.testing import Case

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default


@dataclass
class Call:
    """An SDPA call, with keys and values as they were before any repetition of heads."""

    q: Node
    k: Node
    v: Node
    mask: Node | None
    is_causal: bool
    scale: float


def parsed(graph: GraphEditor, node: Node) -> Call:
    q, k, v, mask, dropout, is_causal, scale, _ = fx.arguments(node).values()
    if dropout:
        raise Refusal("it has dropout", Cause.ARGUMENT, "Call eval() before exporting.")
    if len({len(fx.shape(x)) for x in (q, k, v)}) > 1 or any(
        size not in (1, wanted)
        for x in (k, v)
        for size, wanted in zip(fx.shape(x)[:-3], fx.shape(q), strict=False)
    ):
        raise Refusal("its queries broadcast over its keys")
    fewer = [_unrepeated(graph, x) for x in (k, v)]
    if fx.shape(fewer[0])[:-2] == fx.shape(fewer[1])[:-2]:
        k, v = fewer
    heads = [fx.shape(x)[-3:-2] or (1,) for x in (q, k, v)]
    (queries,), (keys,), (values,) = heads
    if keys != values or (queries != keys and (fx.is_dynamic(queries) or queries % keys)):
        raise Refusal(f"it has {queries} query, {keys} key and {values} value heads")
    q, scale = _with_fixed_scale(graph, q, scale)
    return Call(q, k, v, masks.lean(graph, mask), is_causal, scale)


def _with_fixed_scale(
    graph: GraphEditor, q: Node, scale: Node | float | None
) -> tuple[Node, float]:
    """A scale that is known only at run time goes into the queries."""
    width = fx.shape(q)[-1]
    if scale is None and not fx.is_dynamic(width):
        return q, width**-0.5
    if isinstance(scale, int | float):
        return q, scale
    factor = graph.call(aten.scalar_tensor.default, scale or graph.size(q, -1), dtype=torch.float32)
    factor = factor if scale else graph.call(aten.rsqrt.default, factor)
    return graph.call(aten.mul.Tensor, q, factor), 1.0


def _unrepeated(graph: GraphEditor, x: Node) -> Node:
    x, shape = fx.skip_copies(x), fx.shape(x)
    if len(shape) < 3 or not x.all_input_nodes:
        return x
    source = fx.skip_copies(x.all_input_nodes[0]) if fx.dtype(x.all_input_nodes[0]) else x
    if fx.op(x) is aten.repeat_interleave.self_int and fx.arguments(x)["dim"] in (
        -3,
        len(shape) - 3,
    ):
        return source
    if fx.base_name(x) in ("expand", "repeat") and fx.shape(source) == (
        *shape[:-3],
        1,
        *shape[-2:],
    ):
        return source
    if fx.op(x) is not aten.reshape.default or fx.base_name(source) not in ("expand", "repeat"):
        return x
    single = source.all_input_nodes[0]
    fewer = (*shape[:-3], *fx.shape(single)[-4:-3], *shape[-2:])
    if fx.shape(single) != (*fewer[:-2], 1, *fewer[-2:]) or fx.shape(source)[:-3] != fewer[:-2]:
        return x
    earlier = fx.skip_copies(single)
    if (
        fx.base_name(earlier) in ("unsqueeze", "reshape")
        and fx.shape(earlier.all_input_nodes[0]) == fewer
    ):
        return earlier.all_input_nodes[0]
    return graph.call(aten.squeeze.dim, single, -3)


def attend(graph: GraphEditor, call: Call) -> Node:
    if call.is_causal and call.mask:
        raise Refusal("it has both a mask and is_causal")
    bias, rows = masks.bias_and_rows(graph, call.mask)
    if call.is_causal:
        bias = masks.causal_bias(graph, call.q, call.k)
    result = graph.call(kernels.ATTENTION, call.q, call.k, call.v, bias, call.scale)
    return masks.zero_hidden_rows(graph, graph.require_lowered(result), rows)


@rewrite(SDPA, requires=["tiled_attention"])
def attention(graph: GraphEditor, node: Node) -> Node:
    """SDPA with any mask, is_causal, and grouped heads however they are spelled.

    Layers share their mask work. Dropout stays outside.
    """
    return attend(graph, parsed(graph, node))


def _qkv(queries: int = 4, keys: int = 6, heads: int = 2, batch: int = 2) -> tuple[Any, ...]:
    return randn(batch, 4, queries, 8), randn(batch, heads, keys, 8), randn(batch, heads, keys, 5)


@attention.cases
def _attention() -> Iterator[Case]:
    def interleaved(q: Any, k: Any, v: Any) -> Any:
        return F.scaled_dot_product_attention(
            q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        )

    def expanded(q: Any, *kv: Any) -> Any:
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
    yield Case(
        lambda x: F.scaled_dot_product_attention(x, x, x),
        randn(2, 3, 4, 8),
        more=[randn(2, 3, 4, 5)],
        dynamic={3: Dim("width", min=2, max=8)},
        may_stay=["scalar_tensor"],
    )


@kernels.tiled_attention.cases
def _tiled_attention() -> Iterator[Case]:
    long = (*(randn(1, 2, 2600, 8) for _ in "qkv"), randn(2600, 2600))
    yield Case(F.scaled_dot_product_attention, long, nodes={"Softmax": 4}, traps=False)
