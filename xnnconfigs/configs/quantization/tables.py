"""Quantized embedding tables, and quantized constants that no kernel reads."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.quantization import forms, linears

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
_SMALL_BYTES = 16384
# Stock's configs may take these into a statically quantized op, and the runtime has their kernels.
_RUNNABLE = (decomposed.dequantize_per_tensor.default, decomposed.dequantize_per_channel.default)


@rewrite(aten.embedding.default)
def quantized_embedding(graph: GraphEditor, node: Node) -> Node | None:
    """A lookup in a table of 8 or 4 bits dequantizes only the rows that it picks.

    The runtime needs ExecuTorch's quantized kernels, which its Android and iOS builds have.
    """
    table, indices, *_ = fx.arguments(node).values()
    weight = forms.stored(graph, table)
    return weight and lookup(graph, weight.by_rows(), indices, node.meta["val"].dtype)


def lookup(graph: GraphEditor, table: forms.Stored, indices: Node, dtype: torch.dtype) -> Node:
    """The codes lie as a linear stores them, so a tied output layer can share their bytes."""
    width, scales = table.codes.shape[1], table.scales
    if torch.equal(scales.bfloat16().float(), scales) and not table.zero_points.any():
        scales = scales.bfloat16()
    zero_points = None
    if table.zero_points.any():
        (zero_points,) = linears.constants(graph, table, table.zero_points)
    packs = table.bits == 4 and table.group_size % 2 == 0
    kernel, most, codes = decomposed.embedding_byte.dtype, 127, table.codes
    if packs:
        nibbles = (table.codes + 8).to(torch.uint8)
        kernel, most = decomposed.embedding_4bit.dtype, 7
        codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    parts = linears.constants(graph, table, codes, scales)
    if fx.dtype(indices) != torch.int64:
        indices = graph.call(aten._to_copy.default, indices, dtype=torch.int64)
    rows = graph.call(kernel, *parts, zero_points, -most - 1, most, indices, dtype=torch.float32)
    if packs:  # The kernel reads the high half of each byte first, and XNNPACK the low half.
        pairs = graph.constant(torch.arange(width).view(-1, 2).flip(1).flatten())
        rows = graph.call(aten.index_select.default, rows, -1, pairs)
    return rows if dtype == torch.float32 else graph.call(aten._to_copy.default, rows, dtype=dtype)


@rewrite(*forms.DEQUANTIZE)
def stray_dequantization(graph: GraphEditor, node: Node) -> Node | None:
    """A small quantized constant that no quantized kernel reads is stored as floats.

    A large one would swell the file, so it gets an error that names a form that works.
    """
    weight = forms.stored(graph, node)
    if not weight or fx.op(node) in _RUNNABLE:
        return None
    dtype = node.meta["val"].dtype
    if weight.codes.numel() * dtype.itemsize <= _SMALL_BYTES and not any(
        map(_is_product, node.users)
    ):
        return graph.constant(weight.dequantized().to(dtype), like=node)
    if any(map(_is_product, node.users)):
        return None  # `quantized_linear` has said why, or is off.
    readers = ", ".join(sorted({fx.base_name(user) for user in node.users}))
    raise Refusal(
        f"its weight is read by {readers}, and only linears and embeddings take this form",
        Cause.QUANTIZATION,
        "Leave this layer in float, or quantize it statically with XNNPACKQuantizer.",
    )


def _is_product(node: Node) -> bool:
    return fx.op(node) in linears.PRODUCTS


# Cases.


@quantized_embedding.cases
def _quantized_embedding() -> Iterator[Case]:
    for most, groups, dtype in ((128, 1, torch.int64), (8, 2, torch.int32)):
        codes = torch.randint(-most, most, (50, 16), dtype=torch.int8)
        scales, zero_points = randn(50, groups), torch.randint(2, (50, groups), dtype=torch.int8)
        parameters = codes, [1, 16 // groups], scales, zero_points, torch.int8, -most, most - 1
        yield Case(
            lambda ids, p=parameters: (
                F.embedding(ids, torch.ops.torchao.dequantize_affine(*p), 2) * 2
            ),
            torch.tensor([[2, 49, 0]], dtype=dtype),
            may_stay=["embedding_byte", "embedding_4bit"],
        )


@stray_dequantization.cases
def _stray_dequantization() -> Iterator[Case]:
    parameters = torch.randint(9, (3, 4), dtype=torch.int8), [1, 4], torch.rand(3), None, torch.int8
    yield Case(lambda x: x + torch.ops.torchao.dequantize_affine(*parameters), randn(3, 4))
