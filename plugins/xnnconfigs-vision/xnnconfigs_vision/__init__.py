"""Image ops that stock leaves on fallback kernels."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from xnnconfigs import Builder, Cause, Config, Value, fx, lowering
from xnnconfigs.testing import Case
from xnnconfigs_vision.bicubic import bicubic
from xnnconfigs_vision.channel_shuffle import ChannelShuffleConfig, ChannelShuffleVisitor

aten = torch.ops.aten


def _require_images(b: Builder, x: Value) -> None:
    b.require(x.ndim == 4, f"it takes a batch of images, not a tensor of rank {x.ndim}", Cause.RANK)


@lowering(aten.pixel_shuffle.default, name="vision.pixel_shuffle", keeps_half=True)
def pixel_shuffle(b: Builder, x: Value, factor: int) -> Value:
    """pixel_shuffle."""
    *batch, channels, height, width = x.shape
    blocks = b.reshape(x, (math.prod(batch), channels // factor**2, factor, factor, height, width))
    spread = b.permute(blocks, (0, 1, 4, 2, 5, 3))
    return b.reshape(spread, (*batch, channels // factor**2, height * factor, width * factor))


@lowering(aten.pixel_unshuffle.default, name="vision.pixel_unshuffle", keeps_half=True)
def pixel_unshuffle(b: Builder, x: Value, factor: int) -> Value:
    """pixel_unshuffle, of a fixed height and width."""
    *batch, channels, height, width = x.shape
    height, width = (b.fixed(size, "height or width") // factor for size in (height, width))
    blocks = b.reshape(x, (-1, channels, height, factor, width, factor))
    stacked = b.permute(blocks, (0, 1, 3, 5, 2, 4))
    return b.reshape(stacked, (*batch, channels * factor**2, height, width))


@lowering(
    *(aten.upsample_nearest1d.vec, aten._upsample_nearest_exact1d.vec),
    *(aten.upsample_nearest2d.vec, aten._upsample_nearest_exact2d.vec),
    name="vision.upsample_nearest",
    keeps_half=True,
)
def upsample_nearest(
    b: Builder, x: Value, size: Sequence[int] | None, scales: Sequence[float] | None
) -> Value:
    """Nearest upsampling of lines and images by whole factors, from any size."""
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


@lowering(aten._adaptive_avg_pool2d.default, name="vision.adaptive_avg_pool")
def adaptive_avg_pool(b: Builder, x: Value, size: Sequence[int]) -> Value:
    """Adaptive average pooling from a fixed size, also with windows that overlap."""
    _require_images(b, x)
    b.require(
        not any(map(fx.is_dynamic, (*x.shape[2:], *size))),
        "its size is dynamic",
        Cause.DYNAMIC_SHAPE,
    )
    (batch, channels, height, width), (rows, columns) = x.shape, size
    if height % rows == width % columns == 0:  # XNNPACK's average pooling would drop NaN.
        cells = (batch, channels, rows, height // rows, columns, width // columns)
        return b.mean(b.reshape(x, cells), [3, 5], keepdim=False)
    for dim, new in zip((2, 3), size, strict=True):
        old = x.shape[dim]
        spans = ((i * old // new, -(-(i + 1) * old // new)) for i in range(new))
        x = b.concat([b.mean(b.slice(x, dim, *span), [dim]) for span in spans], dim)
    return x


channel_shuffle = xnnconfigs.upstream_pair(
    ChannelShuffleConfig, ChannelShuffleVisitor, name="vision.channel_shuffle"
)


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


@adaptive_avg_pool.cases
def _adaptive_avg_pool() -> Iterator[Case]:
    yield Case(nn.AdaptiveAvgPool2d((2, 3)), randn(2, 3, 8, 9), extreme=True)
    yield Case(nn.AdaptiveAvgPool2d((3, 6)), randn(2, 3, 7, 5), extreme=True)


# One image, since eager itself gives the wrong shape for none.
pixel_unshuffle.cases(lambda: [Case(nn.PixelUnshuffle(2), randn(1, 3, 4, 6), extreme=True)])
channel_shuffle.cases(lambda: [Case(nn.ChannelShuffle(2), randn(2, 6, 3, 5), extreme=True)])


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [
        pixel_shuffle,
        pixel_unshuffle,
        upsample_nearest,
        bicubic,
        adaptive_avg_pool,
        channel_shuffle,
    ]
