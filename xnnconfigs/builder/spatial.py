"""Ops on images. They take and return PyTorch's NCHW axes, and work channels-last."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from xnnconfigs.builder import taps
from xnnconfigs.builder.core import check
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.matmul import MOST_HALF_TERMS
from xnnconfigs.builder.norms import Norms
from xnnconfigs.builder.value import Value
from xnnconfigs.compat.names import FloorDiv
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import Size, dynamic_count, is_dynamic, size_of

_NHWC = (0, 2, 3, 1)
_ALIGN_CORNERS = 0x8
# Within these, unfolding costs little time and memory beside the matmul.
_WIDE = 256
_MOST_TAPS = 3
Pair = Sequence[int]


@dataclass(frozen=True)
class _Geometry:
    """A convolution's. Each field is for the height and the width."""

    stride: Pair
    before: Pair
    after: Pair
    dilation: Pair
    sizes: Sequence[Size]  # Of the result.


def _windows(size: Size, kernel: int, stride: int, padding: int, dilation: int) -> Size:
    span = size + padding - dilation * (kernel - 1) - 1
    return size_of((FloorDiv(span, stride) if is_dynamic(span) else span // stride) + 1)


def _sides(before: Pair, after: Pair) -> dict[str, int]:
    sides = ("top", before[0]), ("right", after[1]), ("bottom", after[0]), ("left", before[1])
    return {f"padding_{side}": amount for side, amount in sides}


def _pairs(**pairs: Pair) -> dict[str, int]:
    return {
        f"{name}_{axis}": amount
        for name, pair in pairs.items()
        for axis, amount in zip(("height", "width"), pair, strict=True)
    }


def _check_channels(x: Value, inputs: int, bias: Value | None, outputs: int) -> None:
    fits = x.ndim == 4 and (is_dynamic(x.shape[1]) or x.shape[1] == inputs)
    check(fits, f"a filter for {inputs} channels does not fit {list(x.shape)}")
    check(not bias or bias.shape == (outputs,), f"the bias is not for {outputs} channels")


class Spatial(Norms):
    def conv2d(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        dilation: Pair = (1, 1),
        groups: int = 1,
        end_padding: Pair | None = None,
    ) -> Value:
        """As F.conv2d, with a constant weight and bias. The ends may get their own padding."""
        after = end_padding or padding
        self._require_filter(x, weight, bias)
        channels, inputs, *kernel = weight.shape
        _check_channels(x, inputs * groups, bias, channels)
        if x.dtype == torch.float16 and (terms := inputs * math.prod(kernel)) > MOST_HALF_TERMS:
            same = partial(self.conv2d, stride=stride, padding=padding, dilation=dilation)
            same = partial(same, groups=groups, end_padding=after)
            if groups > 1 or terms // inputs > MOST_HALF_TERMS:
                return self._in_float32(same, x, weight, bias)
            return self._in_blocks(x, 1, weight, bias, terms, same)
        axes = zip(x.shape[2:], kernel, stride, padding, after, dilation, strict=True)
        sizes = [_windows(size, k, s, p + q, d) for size, k, s, p, q, d in axes]
        tiles = (
            kernel == list(stride) and not any((*padding, *after)) and max(dilation) == groups == 1
        )
        if tiles and inputs < 8 < kernel[0] * kernel[1] and not dynamic_count(sizes):
            return self._patches(x, weight, bias, sizes)
        line = x.shape[2] == kernel[0] == max(dilation) == groups == 1 and not padding[0] + after[0]
        heavy = line and not dynamic_count(x.shape) and min(channels, sizes[1]) >= _WIDE
        if heavy and 1 < kernel[1] <= _MOST_TAPS and stride[1] <= kernel[1]:
            return self._unfolded(x, weight, bias, stride[1], padding[1], sizes[1])
        geometry = _Geometry(stride, padding, after, dilation, sizes)
        if groups > 1 == inputs and math.prod(kernel) > taps.MOST_TAPS:
            with suppress(Refusal):  # A part may need the end of a dynamic axis cut off.
                return self._in_parts(x, weight, bias, geometry)
        return self._convolved(x, weight, bias, geometry, groups)

    def conv_transpose2d(
        self,
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Pair = (1, 1),
        padding: Pair = (0, 0),
        output_padding: Pair = (0, 0),
        groups: int = 1,
        dilation: Pair = (1, 1),
    ) -> Value:
        """As F.conv_transpose2d, with a constant weight and bias."""
        self._require_filter(x, weight, bias)
        self.require(
            all(extra < step for extra, step in zip(output_padding, stride, strict=True)),
            "its output padding is not below its stride",
        )
        inputs, outputs, *kernel = weight.shape
        _check_channels(x, inputs, bias, outputs * groups)
        axes = zip(x.shape[2:], kernel, stride, padding, dilation, output_padding, strict=True)
        sizes = [size_of((n - 1) * s - 2 * p + d * (k - 1) + o + 1) for n, k, s, p, d, o in axes]
        grouped = self.reshape(weight, (groups, inputs // groups, outputs, *kernel))
        filters = self.reshape(self.transpose(grouped, 1, 2), (groups * outputs, -1, *kernel))
        wide = [self._dense(filters, _NHWC), self._dense(bias) if bias else None]
        result = self._window_op(  # This kernel does not load float16 weights.
            "ConvTranspose2d",
            self.cast(x, torch.float32),
            (groups * outputs, *sizes),
            *(t and self._dense(self.cast(self._value(t), torch.float32)) for t in wide),
            group_input_channels=inputs // groups,
            group_output_channels=outputs,
            groups=groups,
            **_sides(padding, padding),
            **_pairs(kernel=kernel, subsampling=stride, dilation=dilation),
            **_pairs(adjustment=output_padding),
        )
        return self.cast(result, x.dtype)

    def max_pool2d(
        self,
        x: Value,
        kernel: Pair,
        stride: Pair,
        before: Pair = (0, 0),
        after: Pair = (0, 0),
        dilation: Pair = (1, 1),
    ) -> Value:
        """Returns the maximum of each window. Padding does not count, and NaN is dropped."""
        if max(dilation) > 1:  # XNNPACK pads by repeating an edge, which a dilated window skips.
            x = self._pad(x, {2: (before[0], after[0]), 3: (before[1], after[1])}, -math.inf)
            before = after = (0, 0)
        return self._pool("MaxPooling2d", x, kernel, stride, before, after, dilation)

    def avg_pool2d(
        self, x: Value, kernel: Pair, stride: Pair, before: Pair = (0, 0), after: Pair = (0, 0)
    ) -> Value:
        """Returns the mean of each window. Padding does not count, and NaN is dropped."""
        wide = self.cast(x, torch.float32)
        return self.cast(self._pool("AvgPooling2d", wide, kernel, stride, before, after), x.dtype)

    def resize_bilinear(self, x: Value, size: Pair, align_corners: bool = False) -> Value:
        """As F.interpolate(mode="bilinear"), to a fixed size."""
        self.require(not dynamic_count(size), "its output size is dynamic", Cause.DYNAMIC_SHAPE)
        return self._window_op(
            "StaticResizeBilinear2D",
            x,
            (x.shape[1], *size),
            flags=_ALIGN_CORNERS if align_corners else 0,
            **_pairs(new=size),
        )

    def nan_to_inf(self, x: Value) -> Value:
        """Replaces each NaN by +inf. On Arm, minimum and maximum cannot drop a NaN."""
        if x.ndim < 4:
            return self.squeeze(self.nan_to_inf(self.unsqueeze(x, 0)), 0)
        fixed = [dim for dim in range(x.ndim - 1) if not is_dynamic(x.shape[dim])]
        self.require(fixed, "it masks scores whose axes are all dynamic", Cause.DYNAMIC_SHAPE)
        dim = min(fixed, key=lambda dim: x.shape[dim])
        if x.shape[dim] > 1:
            parts = [self.slice(x, dim, at, at + 1) for at in range(x.shape[dim])]
            return self.concat([self.nan_to_inf(part) for part in parts], dim)
        if x.ndim > 4:
            return self.unsqueeze(self.nan_to_inf(self.squeeze(x, dim)), dim)
        # Argmax pooling alone selects by comparing, so it keeps the -inf that comes before a NaN.
        batch, *rest = (axis for axis in range(4) if axis != dim)
        order, spare = (batch, dim, *rest), int(self._ranges.may_be_empty(x.shape[batch]))
        negated = self._pad(-x, {batch: (spare, 0), dim: (1, 0)}, -math.inf)
        pairs = self._dense(negated, order)
        shape = (pairs.shape[0], 1, *pairs.shape[2:])
        largest, indices = Tensor(shape, torch.float32), Tensor(shape, torch.int32)
        window = _sides((0, 0), (0, 0)) | _pairs(pooling=(2, 1))
        self._layout.graph.connect("ArgMaxPooling2d", [pairs], [largest, indices], window)
        # XNNPACK crashes unless a node reads the indices, so they give the sign.
        one = {"num_dims": 4, "offsets": [0] * 4, "sizes": [1] * 4}
        index = self._layout.node("StaticSlice", [indices], [1] * 4, None, **one)
        sign = self._layout.node("Convert", [index], index.shape, torch.float32)
        result = self._value(largest, order) * self.clamp(self._value(sign, order), -1, -1)
        return self.slice(result, batch, spare)

    def _require_filter(self, x: Value, weight: Value, bias: Value | None) -> None:
        self._floats(x, weight, bias)
        fixed = weight.is_constant and (not bias or bias.is_constant)
        self.require(fixed, "its weight or bias is not a constant")

    def _convolved(
        self, x: Value, weight: Value, bias: Value | None, geometry: _Geometry, groups: int
    ) -> Value:
        channels, inputs, *kernel = weight.shape
        depthwise = groups > 1 and inputs == 1
        return self._window_op(
            "DepthwiseConv2d" if depthwise else "Conv2d",
            x,
            (channels, *geometry.sizes),
            self._dense(weight, (1, 2, 3, 0) if depthwise else _NHWC),
            self._dense(bias) if bias else None,
            group_input_channels=inputs,
            group_output_channels=channels // groups,
            groups=groups,
            **_sides(geometry.before, geometry.after),
            **_pairs(kernel=kernel, subsampling=geometry.stride, dilation=geometry.dilation),
            **_pairs(adjustment=(0, 0)),
        )

    def _in_parts(self, x: Value, weight: Value, bias: Value | None, whole: _Geometry) -> Value:
        """A depthwise convolution as a sum of smaller ones."""
        results: list[Value] = []
        for part in taps.cheapest_parts(*map(range, weight.shape[2:])):
            image, filters, before, after, dilation = x, weight, [], [], []
            for axis, taken in enumerate((part.rows, part.columns)):
                gap, dim = whole.dilation[axis], axis + 2
                front = whole.before[axis] - taken[0] * gap
                back = whole.after[axis] - (weight.shape[dim] - 1 - taken[-1]) * gap
                image = self.slice(image, dim, max(-front, 0), back if back < 0 else None)
                filters = self.slice(filters, dim, taken[0], taken[-1] + 1, taken.step)
                before.append(max(front, 0))
                after.append(max(back, 0))
                dilation.append(gap * taken.step)
            geometry = _Geometry(whole.stride, before, after, dilation, whole.sizes)
            offsets = None if results else bias
            results.append(self._convolved(image, filters, offsets, geometry, x.shape[1]))
        return sum(results[1:], results[0])

    def _patches(self, x: Value, weight: Value, bias: Value | None, sizes: list[int]) -> Value:
        """Windows that tile the image are rows of a matmul, which is far faster."""
        (rows, columns), (channels, inputs, high, wide) = sizes, weight.shape
        x = self.slice(self.slice(x, 2, 0, rows * high), 3, 0, columns * wide)
        tiles = self.reshape(x, (x.shape[0], inputs, rows, high, columns, wide))
        flat = self.reshape(self.permute(tiles, (0, 2, 4, 1, 3, 5)), (x.shape[0], *sizes, -1))
        result = self.linear(flat, self.reshape(weight, (channels, -1)), bias)
        return self.permute(result, (0, 3, 1, 2))

    def _unfolded(
        self, x: Value, weight: Value, bias: Value | None, stride: int, padding: int, count: int
    ) -> Value:
        """A line's windows as rows of a matmul. With AVX2, a convolution runs at half its rate."""
        channels, inputs, _, width = weight.shape
        shifts = range(-(-width // stride))
        length = (count + shifts[-1]) * stride
        x = self.pad(x, 3, padding, max(length - padding - x.shape[3], 0))
        line = self.permute(self.slice(x, 3, 0, length), (0, 2, 3, 1))
        steps = self.reshape(line, (x.shape[0], 1, -1, stride * inputs))
        parts = [
            self.slice(self.slice(steps, 3, 0, (width - n * stride) * inputs), 2, n, n + count)
            for n in shifts
        ]
        rows = self.reshape(self.permute(weight, _NHWC), (channels, -1))
        return self.permute(self.linear(self.concat(parts, 3), rows, bias), (0, 3, 1, 2))

    def _pool(
        self,
        kind: str,
        x: Value,
        kernel: Pair,
        stride: Pair,
        before: Pair,
        after: Pair,
        dilation: Pair = (1, 1),
    ) -> Value:
        self.require(max(kernel) > 1, "XNNPACK has no pooling with a window of one element")
        axes = zip(x.shape[2:], kernel, stride, before, after, dilation, strict=True)
        return self._window_op(
            kind,
            x,
            (x.shape[1], *(_windows(size, k, s, p + q, d) for size, k, s, p, q, d in axes)),
            **_sides(before, after),
            **_pairs(pooling=kernel, stride=stride, dilation=dilation),
        )

    def _window_op(
        self, kind: str, x: Value, sizes: Sequence[Size], *weights: Tensor | None, **attributes: Any
    ) -> Value:
        self._floats(x)
        empty = self._ranges.may_be_empty
        self.require(
            not any(map(self._ranges.data_may_empty, x.shape[1:])),
            "XNNPACK fails on an image with no pixels, and the data can make one",
            Cause.EMPTY,
        )
        self.require(
            not is_dynamic(x.shape[1]), "its number of channels is dynamic", Cause.DYNAMIC_SHAPE
        )
        # With no images, pooling fails, and a convolution reports a wrong height and width.
        relabel = "Conv" in kind and is_dynamic(x.shape[0]) and not dynamic_count(sizes)
        spare = int(empty(x.shape[0]) and not relabel)
        images = self._dense(self.pad(x, 0, spare, 0), _NHWC)
        shape = (images.shape[0], *sizes[1:], sizes[0])
        result = self._layout.node(kind, [images, *weights], shape, **attributes)
        if relabel:
            result = self._layout.reshaped(result, shape, force=True)
        return self.slice(self._value(result, _NHWC), 0, spare)
