"""Pooling of images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn, randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering

aten = torch.ops.aten


@dataclass(frozen=True)
class _Window:
    """Each field is for the height and the width."""

    kernel: list[int]
    stride: list[int]
    padding: list[int]


@lowering(
    aten.max_pool2d.default,
    aten.max_pool2d_with_indices.default,
    aten.avg_pool2d.default,
    keeps_half=True,
)
def pooling(b: Builder, x: Value, *args: Any) -> Value | tuple[Value, None]:
    """Lowers 2-D max and average pooling, without indices.

    As with ExecuTorch's own config, a NaN does not reach the result.
    """
    images = b.unsqueeze(x, 0) if x.ndim == 3 else x
    kernel, stride, padding, *settings = args
    window = _Window(*(_pair(b, sizes) for sizes in (kernel, stride or kernel, padding)))
    pool = _average if b.op is aten.avg_pool2d.default else _maximum
    result = pool(b, images, window, *settings)
    if x.ndim == 3:
        result = b.squeeze(result, 0)
    return (result, None) if b.op is aten.max_pool2d_with_indices.default else result


def _pair(b: Builder, sizes: Sequence[int]) -> list[int]:
    return [b.fixed(sizes[0], "window"), b.fixed(sizes[-1], "window")]


def _average(
    b: Builder, x: Value, window: _Window, ceil_mode: bool, count_padding: bool, divisor: int | None
) -> Value:
    x = b.cast(x, torch.float32)
    before, after = window.padding, _end_padding(b, x, window, ceil_mode)
    b.require(not divisor or after == before, "it has both ceil_mode and a divisor")
    if count_padding or divisor:
        x = b.pad(b.pad(x, 2, before[0], before[0]), 3, before[1], before[1])
        before, after = [0, 0], [a - p for a, p in zip(after, before, strict=True)]
    mean = b.avg_pool2d(x, window.kernel, window.stride, before, after)
    return mean * (math.prod(window.kernel) / divisor) if divisor else mean


def _maximum(
    b: Builder, x: Value, window: _Window, dilation: Sequence[int], ceil_mode: bool
) -> Value:
    gaps = _pair(b, dilation)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window.kernel, gaps, strict=True)]
    after = _end_padding(b, x, replace(window, kernel=spans), ceil_mode)
    return b.max_pool2d(x, window.kernel, window.stride, window.padding, after, gaps)


def _end_padding(b: Builder, x: Value, window: _Window, ceil_mode: bool) -> list[int]:
    if not ceil_mode:
        return window.padding
    dynamic = any(map(fx.is_dynamic, x.shape[2:]))
    b.require(not dynamic, "ceil_mode needs a fixed height and width", Cause.DYNAMIC_SHAPE)
    ends = []
    axes = zip(x.shape[2:], window.kernel, window.stride, window.padding, strict=True)
    for size, span, step, pad in axes:
        extra = (span - size - 2 * pad) % step
        starts_inside = size + 2 * pad + extra - span < size + pad
        ends.append(pad + extra * starts_inside)
    return ends


# Cases.


@pooling.cases
def _pooling() -> Iterator[Case]:
    x = randn(2, 3, 8, 9)
    yield Case(nn.MaxPool2d(3, 2, 1, ceil_mode=True), x)
    yield Case(nn.MaxPool2d(3, 1, 1, dilation=2), x, traps=False)
    yield Case(nn.MaxPool2d(2, 3), x[0], traps=False)
    yield Case(nn.AvgPool2d(3, 2, 1, ceil_mode=True), x)
    yield Case(nn.AvgPool2d(3, 2, 1, count_include_pad=False), x, traps=False)
    yield Case(nn.AvgPool2d(2, divisor_override=3), x, traps=False)
    yield Case(nn.MaxPool2d(2, return_indices=True), x, refused=Cause.DTYPE)
