"""Winograd's convolution along the height, composed of stock nodes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnconfigs import Builder, Value, composite
from xnnconfigs.configs.winograd.tiles import BY_POINTS, Tile


def transformed(weight: Tensor, tile: Tile) -> Tensor:
    """[points, outputs, inputs, 1, 3]."""
    filters = torch.einsum("ph,oihw->poiw", tile.filter_matrix, weight.double())
    return filters.unsqueeze(3).to(weight.dtype)


def _winograd_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Sequence[int], low: float, high: float
) -> Tensor:
    undoing = torch.linalg.pinv(BY_POINTS[len(filters)].filter_matrix)
    weight = torch.einsum("hp,poiw->oihw", undoing, filters.squeeze(3).double()).to(x.dtype)
    return F.conv2d(x, weight, bias, 1, list(padding)).clamp(low, high).contiguous()


def _like_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Sequence[int], low: float, high: float
) -> Tensor:
    sides = (side + 2 * pad - 2 for side, pad in zip(x.shape[2:], padding, strict=True))
    return x.new_empty(x.shape[0], filters.shape[1], *sides)


@composite(_winograd_convolution, like=_like_convolution, keeps_half=True, requires=["convolution"])
def winograd_convolution(
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None,
    padding: Sequence[int],
    low: float,
    high: float,
) -> Value:
    """Serializes a 3 x 3 convolution as a 1 x 3 convolution for each of Winograd's points.

    Depthwise convolutions with a stride transform the input's rows, and sums give the output's.
    """
    tile = BY_POINTS[filters.shape[0]]
    height = b.fixed(x.shape[2], "height") + 2 * padding[0] - 2
    count, products = math.ceil(height / tile.rows), []
    for point, weights in enumerate(tile.input_matrix):
        rows = _combined_rows(b, x, weights, tile.rows, count, padding[0])
        own = b.squeeze(b.slice(filters, 0, point, point + 1), 0)
        products.append(b.conv2d(rows, own, None if point else bias, padding=(0, padding[1])))
    results = tile.interpolated(products)
    if math.isfinite(low) or math.isfinite(high):
        results = [b.clamp(result, low, high) for result in results]
    return b.slice(_interleaved(b, results), 2, 0, height)


def _combined_rows(
    b: Builder, x: Value, weights: Tensor, stride: int, count: int, padding: int
) -> Value:
    """Row t is the weighted sum of the rows from `t * stride - padding` on."""
    used = weights.nonzero().flatten().tolist()
    first = min(used[0], padding)  # A weight of 0 costs less than a copy without the first row.
    gap = math.gcd(*(at - first for at in used))
    taps = weights[first : used[-1] + 1 : gap]
    after = (count - 1) * stride + used[-1] + 1 - padding - x.shape[2]
    return b.conv2d(
        x,
        b.constant(taps.view(1, 1, -1, 1).expand(x.shape[1], -1, -1, -1), x.dtype),
        stride=(stride, 1),
        padding=(padding - first, 0),
        dilation=(gap, 1),
        groups=x.shape[1],
        end_padding=(max(after, 0), 0),
    )


def _interleaved(b: Builder, images: list[Value]) -> Value:
    """Their first rows, then their second rows, and so on."""
    batch, channels, rows, width = images[0].shape
    wide = b.concat([b.permute(image, (0, 2, 3, 1)) for image in images], 2)
    tall = b.reshape(wide, (batch, rows * len(images), width, channels))
    return b.permute(tall, (0, 3, 1, 2))
