"""Winograd's convolution, along the height or along both axes, composed of stock nodes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnconfigs import Builder, Value, composite
from xnnconfigs.configs.winograd.tiles import BY_POINTS, Tile

_HEIGHT, _WIDTH = 2, 3
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def transformed(weight: Tensor, tile: Tile, is_square: bool) -> Tensor:
    """Returns [points, outputs, inputs, 1, 3]; if square, [points, points, inputs, outputs]."""
    matrix = tile.filter_matrix
    if is_square:
        return torch.einsum("qw,ph,oihw->qpio", matrix, matrix, weight.double()).to(weight.dtype)
    return torch.einsum("ph,oihw->poiw", matrix, weight.double()).unsqueeze(3).to(weight.dtype)


def _winograd_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Sequence[int], low: float, high: float
) -> Tensor:
    undoing = torch.linalg.pinv(BY_POINTS[len(filters)].filter_matrix)
    if filters.dim() == 4:
        weight = torch.einsum("wq,hp,qpio->oihw", undoing, undoing, filters.double())
    else:
        weight = torch.einsum("hp,poiw->oihw", undoing, filters.squeeze(3).double())
    return F.conv2d(x, weight.to(x.dtype), bias, 1, list(padding)).clamp(low, high).contiguous()


def _like_convolution(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Sequence[int], low: float, high: float
) -> Tensor:
    sides = (side + 2 * pad - 2 for side, pad in zip(x.shape[2:], padding, strict=True))
    return x.new_empty(x.shape[0], filters.shape[3 if filters.dim() == 4 else 1], *sides)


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
    """Serializes a 3 x 3 convolution as one product for each of Winograd's points.

    Depthwise convolutions with a stride transform the input. With tiles along the height the
    products are 1 x 3 convolutions, and with square tiles they are matmuls.
    """
    tile = BY_POINTS[filters.shape[0]]
    height = b.fixed(x.shape[_HEIGHT], "height") + 2 * padding[0] - 2
    points = _points_along(b, x, _HEIGHT, tile, padding[0])
    if filters.ndim == 4:
        rows = _rows_of_squares(b, points, filters, bias, tile, padding[1])
    else:
        rows = tile.interpolated(
            [
                b.conv2d(each, filters[at], None if at else bias, padding=(0, padding[1]))
                for at, each in enumerate(points)
            ]
        )
    if math.isfinite(low) or math.isfinite(high):
        rows = [b.clamp(row, low, high) for row in rows]
    width = x.shape[_WIDTH] + 2 * padding[1] - 2
    return b.slice(b.slice(_interleaved(b, rows), _HEIGHT, 0, height), _WIDTH, 0, width)


def _rows_of_squares(
    b: Builder, points: list[Value], filters: Value, bias: Value | None, tile: Tile, padding: int
) -> list[Value]:
    """Returns the first rows of all tiles, their second rows, and so on.

    The points along the height are stacked as a batch, so that one node serves all of them.
    """
    (batch, inputs, down, _), outputs = points[0].shape, filters.shape[3]
    products = []
    for at, each in enumerate(_points_along(b, b.concat(points, 0), _WIDTH, tile, padding)):
        pixels = b.reshape(b.permute(each, _CHANNELS_LAST), (tile.points, -1, inputs))
        products.append(pixels @ filters[at])
    columns = b.concat(tile.interpolated(products), 2)
    # As an image with one row for each point, whose rows a depthwise convolution combines.
    image = b.permute(b.reshape(columns, (1, tile.points, -1, outputs)), _CHANNELS_FIRST)
    rows = []
    for weights in tile.output_matrix:
        row = b.permute(
            _combined(b, image, _HEIGHT, weights, tile.points, 1, 0, bias), _CHANNELS_LAST
        )
        shape = batch, down, each.shape[_WIDTH] * tile.rows, outputs
        rows.append(b.permute(b.reshape(row, shape), _CHANNELS_FIRST))
    return rows


def _points_along(b: Builder, x: Value, dim: int, tile: Tile, padding: int) -> list[Value]:
    """Returns the input's transform along one axis, as an image for each point."""
    count = math.ceil((x.shape[dim] + 2 * padding - 2) / tile.rows)
    return [_combined(b, x, dim, each, tile.rows, count, padding) for each in tile.input_matrix]


def _combined(
    b: Builder,
    x: Value,
    dim: int,
    weights: Tensor,
    stride: int,
    count: int,
    padding: int,
    bias: Value | None = None,
) -> Value:
    """Returns `count` lines. Line t is a weighted sum of those from `t * stride - padding` on."""
    used = weights.nonzero().flatten().tolist()
    first = min(used[0], padding)  # A weight of 0 costs less than a copy without the first line.
    gap = math.gcd(*(at - first for at in used))
    taps = weights[first : used[-1] + 1 : gap]
    after = (count - 1) * stride + used[-1] + 1 - padding - x.shape[dim]

    def along(amount: int, other: int) -> tuple[int, int]:
        return (amount, other) if dim == _HEIGHT else (other, amount)

    return b.conv2d(
        x,
        b.constant(taps.view(1, 1, *along(-1, 1)).expand(x.shape[1], -1, -1, -1), x.dtype),
        bias,
        stride=along(stride, 1),
        padding=along(padding - first, 0),
        dilation=along(gap, 1),
        groups=x.shape[1],
        end_padding=along(max(after, 0), 0),
    )


def _interleaved(b: Builder, images: list[Value]) -> Value:
    """Returns their first rows, then their second rows, and so on."""
    batch, channels, rows, width = images[0].shape
    wide = b.concat([b.permute(image, _CHANNELS_LAST) for image in images], 2)
    tall = b.reshape(wide, (batch, rows * len(images), width, channels))
    return b.permute(tall, _CHANNELS_FIRST)
