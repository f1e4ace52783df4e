"""Enlarges images by repeating or rearranging their pixels."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn, randn
from torch.export import Dim

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering

aten = torch.ops.aten


@lowering(aten.pixel_shuffle.default, keeps_half=True)
def pixel_shuffle(b: Builder, x: Value, factor: int) -> Value:
    """Lowers pixel_shuffle."""
    *batch, channels, height, width = x.shape
    blocks = b.reshape(x, (math.prod(batch), channels // factor**2, factor, factor, height, width))
    spread = b.permute(blocks, (0, 1, 4, 2, 5, 3))
    return b.reshape(spread, (*batch, channels // factor**2, height * factor, width * factor))


@lowering(
    *(aten.upsample_nearest1d.vec, aten._upsample_nearest_exact1d.vec),
    *(aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec),
    keeps_half=True,
)
def upsample_nearest(
    b: Builder, x: Value, size: Sequence[int] | None, scales: Sequence[float] | None
) -> Value:
    """Lowers nearest upsampling of lines and images by whole factors, from any size."""
    if not scales:
        scales = [new / old for new, old in zip(size or (), x.shape[2:], strict=True)]
    factors = [b.fixed(scale, "factor") for scale in scales]
    b.require(all(float(f).is_integer() for f in factors), "its factors are not whole numbers")
    for length, factor in zip(x.shape[2:], factors, strict=True):
        reason = f"at a factor of {factor:g}, PyTorch's rounding repeats some pixels more often"
        b.require(_repeats_evenly(b.upper_bound(length), int(factor)), reason)
    if x.ndim == 3:
        return b.squeeze(_repeat_pixels(b, b.unsqueeze(x, 2), 1, int(factors[0])), 2)
    return _repeat_pixels(b, x, *map(int, factors))


def _repeats_evenly(length: int, factor: int) -> bool:
    """PyTorch finds a pixel's source as `floor(index * (1 / factor))`, in float32."""
    sources = torch.arange(min(length, 2**24 // factor))
    ends = torch.stack([sources * factor, (sources + 1) * factor - 1])
    return bool(((ends.float() * torch.tensor(1 / factor)).floor() == sources).all())


def _repeat_pixels(b: Builder, x: Value, down: int, across: int) -> Value:
    batch, channels, height, width = x.shape
    if sum(map(fx.is_dynamic, x.shape)) > 1:  # XNNPACK's reshape infers one size alone.
        return _spread_planes(b, x, down, across)
    # Channels-last, so that whole pixels are repeated and a convolution can follow at once.
    pixels = b.reshape(b.permute(x, (0, 2, 3, 1)), (batch, height, 1, width, 1, channels))
    repeated = pixels * b.constant(torch.ones(down, 1, across, 1), x.dtype)
    larger = b.reshape(repeated, (batch, height * down, width * across, channels))
    return b.permute(larger, (0, 3, 1, 2))


def _spread_planes(b: Builder, x: Value, down: int, across: int) -> Value:
    """A transposed convolution of each plane. As groups, channels are slower than the fallback."""
    reason = "its batch is dynamic, and so is its height or width"
    b.require(not fx.is_dynamic(x.shape[0]), reason, Cause.COST, "Fix the size of the batch.")
    ones = b.constant(torch.ones(1, 1, down, across), x.dtype)
    images = (b.transpose(x[n : n + 1], 0, 1) for n in range(x.shape[0]))
    spread = [b.conv_transpose2d(planes, ones, stride=(down, across)) for planes in images]
    return b.transpose(b.concat(spread, 1), 0, 1)


# Cases.


@pixel_shuffle.cases
def _pixel_shuffle() -> Iterator[Case]:
    yield Case(nn.PixelShuffle(2), randn(2, 8, 3, 5), extreme=True)
    heights = {2: Dim("height", max=9)}
    yield Case(nn.PixelShuffle(3), randn(1, 9, 3, 5), more=[randn(1, 9, 8, 5)], dynamic=heights)


@upsample_nearest.cases
def _upsample_nearest() -> Iterator[Case]:
    yield Case(nn.Upsample(scale_factor=2), randn(2, 3, 4, 5), extreme=True)
    yield Case(nn.Upsample((4, 15)), randn(2, 3, 4, 5), traps=False)
    yield Case(nn.Upsample(scale_factor=3, mode="nearest-exact"), randn(2, 3, 5), traps=False)
    yield Case(
        nn.Upsample(scale_factor=(2, 3)),
        randn(2, 3, 4, 5),
        more=[randn(2, 3, 9, 2)],
        dynamic={2: Dim("height", max=9), 3: Dim("width", max=9)},
        extreme=True,
    )
    yield Case(nn.Upsample(scale_factor=1.5), randn(2, 3, 4, 6), refused="whole numbers")
