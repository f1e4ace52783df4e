"""Image ops that stock leaves on fallback kernels."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn, randn

import xnnconfigs
from xnnconfigs import Builder, Cause, Config, Value, fx, lowering
from xnnconfigs.testing import Case
from xnnconfigs_vision.bicubic import bicubic
from xnnconfigs_vision.channel_shuffle import ChannelShuffleConfig, ChannelShuffleVisitor

aten = torch.ops.aten


def _require_images(b: Builder, x: Value) -> None:
    b.require(x.ndim == 4, f"it takes a batch of images, not a tensor of rank {x.ndim}", Cause.RANK)


@lowering(aten.pixel_unshuffle.default, name="vision.pixel_unshuffle", keeps_half=True)
def pixel_unshuffle(b: Builder, x: Value, factor: int) -> Value:
    """pixel_unshuffle, of a fixed height and width."""
    *batch, channels, height, width = x.shape
    height, width = (b.fixed(size, "height or width") // factor for size in (height, width))
    blocks = b.reshape(x, (-1, channels, height, factor, width, factor))
    stacked = b.permute(blocks, (0, 1, 3, 5, 2, 4))
    return b.reshape(stacked, (*batch, channels * factor**2, height, width))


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
        pixel_unshuffle,
        bicubic,
        adaptive_avg_pool,
        channel_shuffle,
    ]
