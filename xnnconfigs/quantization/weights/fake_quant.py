"""What a quantized layer computes, in the float model's own bases."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.layers import Convolution, convolution_of, linear_of
from xnnconfigs.core import matmul
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.basis import rotated
from xnnconfigs.quantization.model import Kind, Layer, Weight
from xnnconfigs.quantization.plan import Choice


def stored_matrix(
    weight: Weight, choice: Choice, rows: torch.Tensor | slice = slice(None)
) -> torch.Tensor:
    """It reads the new basis, and writes the old one."""
    if choice.rounded is None:
        return plain(weight.matrix[rows]).half().float()
    matrix = rounding.dequantized(choice.rounded.values[rows], choice.rounded.scales[rows])
    return choice.after.undone(matrix.t()).t() if choice.after else matrix


def seen_by(layer: Layer, choice: Choice, x: torch.Tensor, is_static: bool) -> torch.Tensor:
    """The input as the layer's kernel gets it."""
    x = x.float()
    if not choice.is_integer or is_static:
        return x
    found = convolution_of(layer.node)
    if not found:
        return rounding.rounded_rows(choice.before.of_rows(x))
    x = batched(found, x)
    if set(fx.shape(found.weight)[2:]) == set(found.stride) == {found.groups} == {1}:
        return rounding.rounded_rows(x.movedim(1, -1)).movedim(-1, 1)
    return rounding.rounded_rows(x.flatten(1)).view(x.shape)


def result_of(
    layer: Layer,
    choice: Choice,
    matrix: torch.Tensor | None,
    seen: torch.Tensor,
    values: Mapping[Node, Any],
) -> torch.Tensor:
    """`matrix` is what `stored_matrix` gives, and `seen` what `seen_by` does."""
    dtype, before = fx.dtype(layer.node), choice.before
    if layer.kind is Kind.EMBEDDING:
        ids = values[layer.x]
        rows = rotated(stored_matrix(layer.weight, choice, ids.flatten()), *before.inverse_rotation)
        rows = rows if before.factors is None else rows * before.factors
        return rows.reshape(*ids.shape, rows.shape[1]).to(dtype)
    assert matrix is not None
    if found := convolution_of(layer.node):
        bias = values[found.bias].float() if found.bias else None
        result = convolved(found, seen, matrix, bias)
        return (result if len(fx.shape(layer.node)) == result.dim() else result[0]).to(dtype)
    linear, result = linear_of(layer.node), matmul.linear(seen, matrix).contiguous()
    if before.has_float_channels:
        columns = plain(layer.weight.matrix.t()[before.float_channels]).float()
        result += values[layer.x].index_select(-1, before.float_channels).float() @ columns
    return (result + values[linear.bias] if linear and linear.bias else result).to(dtype)


def batched(found: Convolution, x: torch.Tensor) -> torch.Tensor:
    return x if x.dim() == len(fx.shape(found.weight)) else x.unsqueeze(0)


def convolved(
    found: Convolution, x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    padded = F.pad(batched(found, x), found.extra_pad)
    return torch.convolution(padded, found.from_rows(matrix), bias, *found.geometry)


def patches(found: Convolution, x: torch.Tensor, most: int, seed: int) -> torch.Tensor:
    """Some of the rows that a convolution's filters are multiplied with."""
    x, kernel = F.pad(batched(found, x), found.extra_pad), fx.shape(found.weight)[2:]
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, found.dilation, strict=True)]
    strides, padding = found.stride, found.padding
    if found.transposed:  # It is a convolution of the flipped filter, with zeros between pixels.
        sizes = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], strides, strict=True)]
        spread = x.new_zeros(*x.shape[:2], *sizes)
        spread[tuple(slice(None, None, step) for step in (1, 1, *strides))] = x
        x, strides = spread, [1] * len(kernel)
        padding = [span - 1 - pad for span, pad in zip(spans, padding, strict=True)]
    x = F.pad(x, [amount for pad in reversed(padding) for amount in (pad, pad)])
    for axis, (span, step, gap) in enumerate(zip(spans, strides, found.dilation, strict=True)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    x = x.movedim(1, 1 + len(kernel))
    pixels = x.shape[: 1 + len(kernel)]
    picked = torch.randperm(pixels.numel(), generator=torch.Generator().manual_seed(seed))[:most]
    rows = x[torch.unravel_index(picked, pixels)]
    return (rows.flip(list(range(2, rows.dim()))) if found.transposed else rows).flatten(1)
