"""Pooling and resizing of images."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, randn
from torch.export import Dim

from xnnconfigs import Builder, Cause, Value, fx, lowering
from xnnconfigs.testing import Case

aten = torch.ops.aten


@lowering(aten.max_pool2d.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default)
def pooling(b: Builder, x: Value, *args: Any) -> Any:
    """2-D max and average pooling, without indices.

    As with stock, NaN does not come through.
    """
    if x.ndim == 3:
        result = pooling.body(b, b.unsqueeze(x, 0), *args)
        return (b.squeeze(result[0], 0), None) if type(result) is tuple else b.squeeze(result, 0)
    kernel, stride, padding = (
        [b.fixed(n, "window") for n in (pair[0], pair[-1])]
        for pair in (args[0], args[1] or args[0], args[2])
    )
    if b.op is aten.avg_pool2d.default:
        ceil_mode, count_padding, divisor = args[3:]
        after = _end_padding(b, x, kernel, stride, padding, ceil_mode)
        b.require(not divisor or after == padding, "it has both ceil_mode and a divisor")
        if count_padding or divisor:
            x = b.pad(b.pad(x, 2, padding[0], padding[0]), 3, padding[1], padding[1])
            after, padding = [a - p for a, p in zip(after, padding, strict=True)], [0, 0]
        mean = b.avg_pool2d(x, kernel, stride, padding, after)
        return mean * (kernel[0] * kernel[1] / divisor) if divisor else mean
    dilation = [args[3][0], args[3][-1]]
    spans = [(window - 1) * gap + 1 for window, gap in zip(kernel, dilation, strict=True)]
    after = _end_padding(b, x, spans, stride, padding, args[4])
    result = b.max_pool2d(x, kernel, stride, padding, after, dilation)
    return result if b.op is aten.max_pool2d.default else (result, None)


def _end_padding(
    b: Builder, x: Value, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> list[int]:
    if not ceil_mode:
        return padding
    dynamic = any(map(fx.is_dynamic, x.shape[2:]))
    b.require(not dynamic, "ceil_mode needs a fixed height and width", Cause.DYNAMIC_SHAPE)
    ends = []
    for size, window, step, pad in zip(x.shape[2:], kernel, stride, padding, strict=True):
        extra = (window - size - 2 * pad) % step
        starts_inside = size + 2 * pad + extra - window < size + pad
        ends.append(pad + extra * starts_inside)
    return ends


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


@lowering(aten.upsample_bilinear2d.vec)
def bilinear_resize(
    b: Builder, x: Value, size: Any, align_corners: bool, scales: Sequence[float] | None
) -> Value:
    """Bilinear resizing to a fixed size."""
    if scales:
        size = [
            length * b.fixed(scale, "scale")
            for length, scale in zip(x.shape[2:], scales, strict=True)
        ]
        b.require(
            not any(map(fx.is_dynamic, size)), "its output size is dynamic", Cause.DYNAMIC_SHAPE
        )
        whole = all(length == int(length) for length in size)
        b.require(whole or align_corners, "its scale does not give a whole size")
        size = [int(length) for length in size]
    return b.resize_bilinear(x, size, align_corners)


@bilinear_resize.cases
def _bilinear_resize() -> Iterator[Case]:
    x = randn(2, 3, 4, 5)
    yield Case(nn.Upsample(scale_factor=2, mode="bilinear"), x)
    yield Case(nn.Upsample((7, 3), mode="bilinear", align_corners=True), x, traps=False)
    yield Case(nn.Upsample(scale_factor=1.3, mode="bilinear"), x, refused="whole size")
    yield Case(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        x,
        dynamic={2: Dim("height", min=2, max=8)},
        refused=Cause.DYNAMIC_SHAPE,
    )
