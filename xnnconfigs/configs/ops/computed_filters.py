"""Convolutions whose filters the model computes. XNNPACK's own nodes need constant ones."""

from collections.abc import Sequence
from itertools import product

from xnnconfigs import Builder, Cause, Value, fx

Pair = Sequence[int]
_MOST_TAPS = 256


def convolved(
    b: Builder, x: Value, weight: Value, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Value:
    """Computes conv2d as a matmul of the filters with the image's patches."""
    outputs, inputs, *kernel = (b.fixed(size, "filter's size") for size in weight.shape)
    for dim, amount in zip((2, 3), padding, strict=True):
        x = b.pad(x, dim, amount, amount)
    b.require(
        not any(map(fx.is_dynamic, x.shape[1:])),
        "its filter is computed, and its image's size is dynamic",
        Cause.DYNAMIC_SHAPE,
    )
    axes = zip(x.shape[2:], kernel, stride, dilation, strict=True)
    sides = [(size - gap * (taps - 1) - 1) // step + 1 for size, taps, step, gap in axes]
    pixels = b.contiguous(b.permute(x, (0, 2, 3, 1)))
    rows = _taps(b, pixels, 1, kernel[0], sides[0], stride[0], dilation[0])
    batch, count = x.shape[0], sides[0] * sides[1]
    if inputs == outputs // groups == 1 and kernel[0] * kernel[1] <= _MOST_TAPS:
        taps = [
            tap
            for row in rows
            for tap in _taps(b, row, 2, kernel[1], sides[1], stride[1], dilation[1])
        ]
        places = product(*map(range, kernel))
        terms = [tap * weight[:, 0, i, j] for tap, (i, j) in zip(taps, places, strict=True)]
        return b.permute(sum(terms[1:], terms[0]), (0, 3, 1, 2))
    by_row = b.concat([b.reshape(row, (*row.shape[:3], groups, inputs)) for row in rows], 4)
    patches = b.concat(_taps(b, by_row, 2, kernel[1], sides[1], stride[1], dilation[1]), 4)
    patches = b.transpose(b.reshape(patches, (batch * count, groups, -1)), 0, 1)
    filters = b.reshape(b.permute(weight, (0, 3, 2, 1)), (groups, outputs // groups, -1))
    result = b.transpose(patches @ b.transpose(filters, 1, 2), 0, 1)
    return b.permute(b.reshape(result, (batch, *sides, outputs)), (0, 3, 1, 2))


def _taps(
    b: Builder, x: Value, dim: int, taps: int, count: int, step: int, gap: int
) -> list[Value]:
    """Returns the lines that each tap along one axis sees."""
    b.require(taps <= _MOST_TAPS, f"its computed filter is over {_MOST_TAPS} taps long", Cause.COST)
    reach = (count - 1) * step + 1
    return [b.slice(x, dim, at, at + reach, step) for at in range(0, taps * gap, gap)]


def transposed(
    b: Builder,
    x: Value,
    weight: Value,
    stride: Pair,
    padding: Pair,
    output_padding: Pair,
    groups: int,
    dilation: Pair,
) -> Value:
    """Computes conv_transpose2d with flipped filters, on an image with zeros between its pixels."""
    inputs, outputs, *kernel = weight.shape
    grouped = b.reshape(weight, (groups, inputs // groups, outputs, *kernel))
    filters = b.reshape(b.transpose(grouped, 1, 2), (groups * outputs, -1, *kernel))
    for axis, taps in enumerate(kernel):
        dim, size = axis + 2, b.fixed(x.shape[axis + 2], "height or width")
        filters = b.concat([b.slice(filters, dim, at, at + 1) for at in reversed(range(taps))], dim)
        spread = b.pad(b.unsqueeze(x, dim + 1), dim + 1, 0, stride[axis] - 1)
        x = b.reshape(spread, (*x.shape[:dim], size * stride[axis], *x.shape[dim + 1 :]))
        before = (taps - 1) * dilation[axis] - padding[axis]
        after = before + output_padding[axis] - (stride[axis] - 1)
        x = b.pad(x, dim, max(before, 0), max(after, 0))
        x = b.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
    return convolved(b, x, filters, (1, 1), (0, 0), dilation, groups)
