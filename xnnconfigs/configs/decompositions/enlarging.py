"""Bilinear enlarging of dynamic sizes. XNNPACK's own node has a fixed output size."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, rewrite
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
_LARGEST_FACTOR = 32


def _enlarged_pixels(x: Tensor, down: int, across: int) -> Tensor:
    batch, channels, height, width = x.shape
    larger = F.interpolate(x, (height * down, width * across), mode="bilinear")
    return larger.permute(0, 2, 3, 1).reshape(batch, height, down * width, across * channels)


def _like_pixels(x: Tensor, down: int, across: int) -> Tensor:
    batch, channels, height, width = x.shape
    return x.new_empty(batch, height, down * width, across * channels)


@composite(_enlarged_pixels, like=_like_pixels, requires=["convolution"])
def enlarged_pixels(b: Builder, x: Value, down: int, across: int) -> Value:
    """Serializes the pixels of a larger image, in the order of its channels-last memory."""
    wide = b.concat([_phase(b, x, 3, phase, across) for phase in range(across)], 1)
    rows = [b.permute(_phase(b, wide, 2, phase, down), (0, 2, 3, 1)) for phase in range(down)]
    return b.concat(rows, 2)


def _phase(b: Builder, x: Value, dim: int, phase: int, factor: int) -> Value:
    """Every nth line of the result. At an edge, the one source line gets the whole weight."""
    shift = (phase + 0.5) / factor - 0.5
    if shift == 0:
        return x
    taps = torch.tensor([-shift, 1 + shift] if shift < 0 else [1 - shift, shift])
    taps, edge = (taps.view(2, 1), (1, 0)) if dim == 2 else (taps.view(1, 2), (0, 1))
    before, after = (edge, (0, 0)) if shift < 0 else ((0, 0), edge)

    def blended(image: Value) -> Value:
        channels = b.fixed(image.shape[1], "number of channels")
        kernel = b.constant(taps.expand(channels, 1, -1, -1))
        return b.conv2d(image, kernel, padding=before, groups=channels, end_padding=after)

    return blended(x) * (1 / blended(b.full_like(x, 1.0, [dim])))


@rewrite(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec, phase="decompose")
def whole_factor_resize(graph: GraphEditor, node: Node) -> Node | None:
    """Enlarges dynamic sizes bilinearly by a whole factor, if align_corners is off.

        interpolate(x, scale_factor=2)  ->  two-tap depthwise convolutions, interleaved

    With two dynamic axes, the last reshape is a view between two delegates.
    """
    call, (x, _, align_corners, scales) = graph.call, fx.arguments(node).values()
    olds, news = fx.shape(x)[2:], fx.shape(node)[2:]
    if align_corners or not any(map(fx.is_dynamic, news)):
        return None
    factors = _whole(
        scales or [sympy.cancel(sympy.sympify(n) / o) for n, o in zip(news, olds, strict=True)]
    )
    if factors is None:
        return None
    is_line = len(factors) == 1
    image, (down, across) = (
        (call(aten.unsqueeze.default, x, 2), (1, *factors)) if is_line else (x, factors)
    )
    pixels = graph.fuse(enlarged_pixels, image, down, across)
    batch, channels, height, width = graph.sizes(image)

    def times(size: int | Node | None, factor: int) -> int | Node:
        return size * factor if isinstance(size, int) else call(operator.mul, size, factor)

    shape = [batch, times(height, down), times(width, across), channels]
    result = call(aten.permute.default, call(aten.reshape.default, pixels, shape), [0, 3, 1, 2])
    return call(aten.squeeze.dim, result, 2) if is_line else result


def _whole(factors: Sequence[object]) -> list[int] | None:
    whole = [n for factor in factors for n in range(1, _LARGEST_FACTOR + 1) if factor == n]
    return whole if len(whole) == len(factors) else None


# Cases.


@whole_factor_resize.cases
@enlarged_pixels.cases
def _whole_factor_resize() -> Iterator[Case]:
    pictures = varying((2, 3, 4, 5), (2, 3, 9, 2), (2, 3, 2, 7))
    doubling = Case(nn.Upsample(scale_factor=2, mode="bilinear"), traps=False, **pictures)
    yield replace(doubling, delegates=None)

    def tripling(x: Tensor) -> Tensor:
        return F.interpolate(x, (x.shape[2] * 3, x.shape[3]), mode="bilinear")

    yield replace(doubling, model=tripling, delegates=None)
    yield Case(
        nn.Upsample(scale_factor=4, mode="linear"), **varying((2, 3, 4), (2, 3, 9), (2, 3, 1))
    )
