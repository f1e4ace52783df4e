"""Quantized embeddings, and quantized constants that no kernel reads."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, Cause, GraphEditor, Refusal, Value, composite, fx, rewrite
from xnnconfigs.analysis import quantized
from xnnconfigs.analysis.layers import LINEARS
from xnnconfigs.configs.quantized import linears
from xnnconfigs.quantization import rounding

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
_SMALL_BYTES = 16384
# Stock's configs may take these into a statically quantized op, and the runtime has their kernels.
_RUNNABLE = (decomposed.dequantize_per_tensor.default, decomposed.dequantize_per_channel.default)


@rewrite(aten.embedding.default, phase="fold")
def quantized_embedding(graph: GraphEditor, node: Node) -> Node | None:
    """A lookup in an embedding of 8 or 4 bits dequantizes only the rows that it picks.

    dequantize(w, scales)[ids]  ->  dequantize(w[ids], scales[ids])
    """
    table, indices, *_ = fx.arguments(node).values()
    weight = quantized.stored(graph, table)
    if weight is None:
        return None
    weight = weight.per_channel()
    values, scales = weight.integers, weight.scales
    if weight.bits == 4 and weight.group_size % 2 == 0:
        values = rounding.packed(values)
    if torch.equal(scales.bfloat16().float(), scales):
        scales = scales.bfloat16()
    parts = [values, scales, weight.zero_points] if weight.zero_points.any() else [values, scales]
    rows = lookup(graph, linears.constants(graph, weight, *parts), indices)
    return graph.cast(rows, fx.dtype(node))


def lookup(graph: GraphEditor, table: Sequence[Node], indices: Node) -> Node:
    """Float32 rows of a table's values, scales and zero points, if it has any.

    The values lie as a linear stores them, so a tied output layer can share their bytes.
    """
    dynamic = list(filter(fx.is_dynamic, fx.shape(indices)))
    if len(set(dynamic)) < len(dynamic):  # Undoing the flattening would inflate their bound.
        whole = lookup(graph, table, graph.call(aten.arange.default, fx.shape(table[0])[0]))
        return graph.call(aten.embedding.default, whole, indices)
    listed = graph.call(aten.reshape.default, indices, [-1])
    picked = [graph.call(aten.embedding.default, part, listed) for part in table]
    rows = graph.call(table_rows.op, *picked)
    sizes = graph.sizes(indices)
    return graph.call(aten.reshape.default, rows, [*sizes, fx.shape(rows)[1]])


def _table_rows(integers: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
    if integers.dtype == torch.uint8:
        integers = torch.stack([integers % 16, integers // 16], -1).flatten(1).float() - 8
    groups = integers.float().unflatten(1, (scales.shape[1], -1))
    if zero_points is not None:
        groups = groups - zero_points[..., None]
    return (groups * scales.float()[..., None]).flatten(1)


def _like_rows(integers: Tensor, *rest: object) -> Tensor:
    """Tracing the definition would infer sizes, and inflate their bounds."""
    width = integers.shape[1] * (2 if integers.dtype == torch.uint8 else 1)
    return integers.new_empty((integers.shape[0], width), dtype=torch.float32)


@composite(_table_rows, like=_like_rows)
def table_rows(b: Builder, integers: Value, scales: Value, zero_points: Value | None) -> Value:
    """Dequantizes the rows that a lookup picked. A uint8 holds two values, the low half first."""
    numbers, (count, groups) = b.from_bytes(integers), scales.shape
    if integers.dtype == torch.uint8:
        high = b.floor(numbers * (1 / 16))
        numbers = b.concat([(numbers - high * 16)[..., None], high[..., None]], -1) - 8
    width = math.prod(numbers.shape[1:])
    numbers = b.reshape(numbers, (count, groups, width // groups))
    if zero_points:
        numbers -= zero_points[..., None]
    return b.reshape(numbers * scales[..., None], (count, width))


@rewrite(*quantized.DEQUANTIZE, phase="fold")
def stray_dequantization(graph: GraphEditor, node: Node) -> Node | None:
    """A small quantized constant that no quantized kernel reads is stored as floats.

        x + dequantize(w, scales)  ->  x + constant

    A large one would swell the file, so it gets an error that names a form that works.
    """
    weight = quantized.stored(graph, node)
    if not weight or fx.op(node) in _RUNNABLE:
        return None
    if any(fx.op(user) in LINEARS for user in node.users):
        return None  # `quantized_linear` has said why, or is off.
    dtype = node.meta["val"].dtype
    if weight.integers.numel() * dtype.itemsize <= _SMALL_BYTES:
        return graph.constant(weight.dequantized().to(dtype), like=node)
    readers = ", ".join(sorted({fx.base_name(user) for user in node.users}))
    raise Refusal(
        f"its weight is read by {readers}, and only linears and embeddings take this form",
        Cause.QUANTIZATION,
        "Leave this layer in float, or quantize it statically with XNNPACKQuantizer.",
    )


# Cases.


@quantized_embedding.cases
@table_rows.cases
def _quantized_embedding() -> Iterator[Case]:
    for most, groups, dtype in ((128, 1, torch.int64), (8, 2, torch.int32)):
        integers = torch.randint(-most, most, (50, 16), dtype=torch.int8)
        scales, zero_points = randn(50, groups), torch.randint(2, (50, groups), dtype=torch.int8)
        parameters = integers, [1, 16 // groups], scales, zero_points, torch.int8, -most, most - 1
        table = partial(torch.ops.torchao.dequantize_affine, *parameters)
        ids = torch.tensor([[2, 49, 0]], dtype=dtype)
        yield Case(lambda ids, table=table: F.embedding(ids, table(), 2) * 2, ids)


@stray_dequantization.cases
def _stray_dequantization() -> Iterator[Case]:
    parameters = torch.randint(9, (3, 4), dtype=torch.int8), [1, 4], torch.rand(3), None, torch.int8
    yield Case(lambda x: x + torch.ops.torchao.dequantize_affine(*parameters), randn(3, 4))
