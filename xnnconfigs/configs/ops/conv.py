"""Convolutions over one, two or three axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.ops import computed_filters
from xnnconfigs.configs.samples import varying


@lowering(torch.ops.aten.convolution.default, keeps_half=True)
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    """Lowers convolutions. A 3-D one needs a fixed depth, and computed filters a fixed size."""
    axes = weight.ndim - 2
    if axes == 3:
        b.require(not fx.is_dynamic(x.shape[2]), "its depth is dynamic", Cause.DYNAMIC_SHAPE)
        if transposed:
            return _spread_frames(
                b, x, weight, bias, stride, padding, dilation, output_padding, groups
            )
        return _by_frames(b, x, weight, bias, stride, padding, dilation, groups)

    def pair(values: Sequence[int], neutral: int) -> list[int]:
        values = [b.fixed(value, "geometry") for value in values]
        return [neutral, values[0]] if axes == 1 else [values[0], values[-1]]

    if axes == 1:
        x, weight = b.unsqueeze(x, 2), b.unsqueeze(weight, 2)
    stride, padding, dilation = pair(stride, 1), pair(padding, 0), pair(dilation, 1)
    extra, own_bias = pair(output_padding, 0), bias if bias and bias.is_constant else None
    if not weight.is_constant:
        x, weight, own_bias = b.cast(x, torch.float32), b.cast(weight, torch.float32), None
        if transposed:
            result = computed_filters.transposed(
                b, x, weight, stride, padding, extra, groups, dilation
            )
        else:
            result = computed_filters.convolved(b, x, weight, stride, padding, dilation, groups)
    elif transposed:
        result = b.conv_transpose2d(x, weight, own_bias, stride, padding, extra, groups, dilation)
    else:
        result = b.conv2d(x, weight, own_bias, stride, padding, dilation, groups)
    if bias and not own_bias:
        result += b.reshape(b.cast(bias, result.dtype), (-1, 1, 1))
    return b.squeeze(result, 2) if axes == 1 else result


def _triple(b: Builder, sizes: Sequence[int]) -> list[int]:
    """One number stands for all three axes."""
    return [b.fixed(sizes[axis % len(sizes)], "geometry") for axis in range(3)]


def _by_frames(b: Builder, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    """A 3-D convolution as 2-D ones, on the frames that each tap along the depth sees."""
    *sizes, groups = geometry
    stride, padding, dilation = (_triple(b, each) for each in sizes)
    frames = b.transpose(b.pad(x, 2, padding[0], padding[0]), 1, 2)
    taps = weight.shape[2]
    depth = (frames.shape[1] - dilation[0] * (taps - 1) - 1) // stride[0] + 1
    reach = (depth - 1) * stride[0] + 1
    images, filters = [], [weight[:, :, tap] for tap in range(taps)]
    for first in range(0, taps * dilation[0], dilation[0]):
        seen = b.slice(frames, 1, first, first + reach, stride[0])
        images.append(b.reshape(seen, (x.shape[0] * depth, *seen.shape[2:])))
    if groups == 1:  # Then the taps are further channels of one convolution.
        images, filters = [b.concat(images, 1)], [b.concat(filters, 1)]
    flat = stride[1:], padding[1:], dilation[1:], groups
    result = b.conv2d(images[0], filters[0], bias, *flat)
    for image, part in zip(images[1:], filters[1:], strict=True):
        result += b.conv2d(image, part, None, *flat)
    return b.transpose(b.reshape(result, (x.shape[0], depth, *result.shape[1:])), 1, 2)


def _spread_frames(
    b: Builder, x: Value, weight: Value, bias: Value | None, *geometry: Any
) -> Value:
    """A transposed 3-D convolution as 2-D ones. Each tap along the depth writes every nth frame."""
    *sizes, groups = geometry
    stride, padding, dilation, extra = (_triple(b, each) for each in sizes)
    (batch, _, depth), taps, step = x.shape[:3], weight.shape[2], stride[0]
    images = b.reshape(b.transpose(x, 1, 2), (batch * depth, x.shape[1], *x.shape[3:]))
    length = (depth - 1) * step + dilation[0] * (taps - 1) + 1 + extra[0]
    rounds, flat = -(-length // step), (stride[1:], padding[1:], extra[1:], groups, dilation[1:])
    phases: dict[int, Value] = {}
    for tap in range(taps):
        shift, phase = divmod(tap * dilation[0], step)
        spread = b.conv_transpose2d(images, weight[:, :, tap], None, *flat)
        frames = b.reshape(spread, (batch, depth, 1, *spread.shape[1:]))
        frames = b.pad(frames, 1, shift, rounds - depth - shift)
        phases[phase] = phases[phase] + frames if phase in phases else frames
    parts = [phases.get(phase) or b.full_like(frames, 0.0) for phase in range(step)]
    frames = b.reshape(b.concat(parts, 2), (batch, rounds * step, *frames.shape[3:]))
    result = b.transpose(b.slice(frames, 1, padding[0], length - padding[0]), 1, 2)
    return result + b.reshape(bias, (-1, 1, 1, 1)) if bias else result


# Cases.


@convolution.cases
def _convolution() -> Iterator[Case]:
    x = randn(2, 4, 9, 10)
    block = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU(), nn.Conv2d(6, 12, 3, groups=6)
    yield Case(nn.Sequential(*block), x, nodes={"StaticTranspose": 2})
    yield Case(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), x)
    yield Case(nn.Conv2d(4, 5, 4, 4), x, nodes={"FullyConnected": 1})
    yield Case(nn.Conv2d(1, 3, 1), randn(2, 1, 4, 6).to(memory_format=torch.channels_last))
    yield Case(nn.Conv1d(2, 4, 3, dilation=2), **varying((2, 2, 8), (4, 2, 20), (1, 2, 6)))
    wide = nn.Conv1d(3, 256, 3, 2, 1)
    yield Case(wide, randn(2, 3, 513), nodes={"FullyConnected": 1}, traps=False)
    clip = randn(2, 4, 7, 6, 5)
    yield Case(nn.Conv3d(4, 6, 3, (2, 1, 2), 1, (2, 1, 1)), clip, nodes={"Conv2d": 1})
    yield Case(nn.Conv3d(4, 4, (3, 1, 2), padding=(1, 0, 1), groups=4), clip, traps=False)
    yield Case(nn.ConvTranspose3d(4, 2, 2, 2), clip, nodes={"ConvTranspose2d": 2})
    yield Case(nn.ConvTranspose3d(4, 6, 3, 2, 1, 1, groups=2), clip, traps=False)
    yield Case(nn.ConvTranspose3d(4, 2, 2, (3, 1, 1), dilation=(4, 1, 2)), clip, traps=False)
    yield Case(nn.Conv2d(4, 8, 7, padding=3, groups=4), x, nodes={"DepthwiseConv2d": 3})
    yield Case(nn.Conv2d(4, 4, (6, 9), (2, 1), (0, 5), (1, 2), groups=4), x, traps=False)
    lengths = varying((2, 4, 8), (2, 4, 50), (2, 4, 2), from_zero=True)
    yield Case(nn.Conv1d(4, 4, 31, padding=15, groups=4), nodes={"DepthwiseConv2d": 2}, **lengths)


@convolution.cases
def _computed_filters() -> Iterator[Case]:
    def several(x: torch.Tensor, w: torch.Tensor) -> list[torch.Tensor]:
        grouped = F.conv2d(x, w[:, :2], w[:, 0, 0, 0], 2, 1, groups=2)
        depthwise = F.conv2d(x, w[:, :1, :2], dilation=2, groups=4)
        spread = F.conv_transpose2d(x, w, None, 2, (1, 3), 1, groups=2)
        return [F.conv2d(x, w), grouped, depthwise, spread, F.conv1d(x[:, :, 0], w[:, :, 0])]

    yield Case(several, (randn(2, 4, 7, 8), randn(4, 4, 3, 3)), nodes={"Conv2d": 0}, traps=False)
