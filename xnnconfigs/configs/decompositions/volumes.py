"""3-D average pooling, for which the runtime has no kernel."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.samples import values_only, varying

aten = torch.ops.aten
_ADAPTIVE = (aten.adaptive_avg_pool3d.default, aten._adaptive_avg_pool3d.default)  # noqa: SLF001


@rewrite(aten.avg_pool3d.default, *_ADAPTIVE, phase="decompose")
def volume_pooling(graph: GraphEditor, node: Node) -> Node | None:
    """Computes 3-D average pooling as a depthwise convolution. Adaptive pooling needs equal
    windows.

    avg_pool3d(x, size)  ->  conv3d(x, ones(size) / count, groups=channels)
    """
    x, *settings = fx.arguments(node).values()
    sides, results = fx.shape(x)[-3:], fx.shape(node)[-3:]
    if not fx.tensors(x)[0].is_floating_point():
        return None if fx.op(node) in _ADAPTIVE else _of_integers(graph, node, x, settings)
    if fx.op(node) in _ADAPTIVE:
        if results == (1, 1, 1):
            return graph.call(aten.mean.dim, x, [-3, -2, -1], True)
        if any(fx.is_dynamic(old) or old % new for old, new in zip(sides, results, strict=True)):
            raise Refusal("its windows are of different sizes")
        window = [old // new for old, new in zip(sides, results, strict=True)]
        settings = [window, window, [0], False, True, None]
    kernel, stride, padding, ceil_mode, count_padding, divisor = settings
    kernel, stride, padding = ((list(n) * 3)[:3] for n in (kernel, stride or kernel, padding))
    if not ceil_mode and (count_padding or divisor or not any(padding)):
        return _sums(graph, x, 1 / (divisor or math.prod(kernel)), kernel, stride, padding)
    if any(map(fx.is_dynamic, sides)):
        raise Refusal("its divisors differ at the edges of a dynamic axis", Cause.DYNAMIC_SHAPE)
    axes = zip(sides, results, kernel, stride, padding, strict=True)
    extra = [max((new - 1) * s + k - old - 2 * p, 0) for old, new, k, s, p in axes]
    ends = [n for each in reversed(extra) for n in (0, each)]
    factors = (1 / _divisors(sides, settings)).to(fx.dtype(x))
    padded = graph.call(aten.constant_pad_nd.default, x, ends) if any(ends) else x
    share = 1 / math.prod(kernel)  # So that float16 does not overflow.
    means = _sums(graph, padded, share, kernel, stride, padding)
    return graph.call(aten.mul.Tensor, means, graph.constant(factors / share))


def _divisors(sides: Sequence[int], settings: Sequence[Any]) -> torch.Tensor:
    """Returns what eager divides each window's sum by."""
    ones = torch.ones(1, *sides, dtype=torch.float64)
    return (aten.avg_pool3d(ones, *settings[:-1], 1) / aten.avg_pool3d(ones, *settings)).round()


def _of_integers(graph: GraphEditor, node: Node, x: Node, settings: Sequence[Any]) -> Node:
    """Adds up slices, since a float32 sum would round, and truncates the quotient as eager does."""
    call, sides, results = graph.call, fx.shape(x)[-3:], fx.shape(node)[-3:]
    if any(map(fx.is_dynamic, sides)):
        raise Refusal("it pools integers along a dynamic axis", Cause.DYNAMIC_SHAPE)
    kernel, stride, padding = settings[:3]
    kernel, stride, padding = ((list(n) * 3)[:3] for n in (kernel, stride or kernel, padding))
    for axis, count, taps, step, pad in zip(
        (-3, -2, -1), results, kernel, stride, padding, strict=True
    ):
        padded = call(aten.constant_pad_nd.default, x, [*[0, 0] * (-axis - 1), pad, pad + step])
        reach = (count - 1) * step + 1
        parts = [call(aten.slice.Tensor, padded, axis, at, at + reach, step) for at in range(taps)]
        x = reduce(partial(call, aten.add.Tensor), parts)
    divisors = graph.constant(_divisors(sides, settings).to(fx.dtype(x)))
    return call(aten.div.Tensor_mode, x, divisors, rounding_mode="trunc")


def _sums(
    graph: GraphEditor,
    x: Node,
    weight: float,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
) -> Node:
    channels = fx.shape(x)[-4]
    if fx.is_dynamic(channels):
        raise Refusal("its number of channels is dynamic", Cause.DYNAMIC_SHAPE)
    filters = graph.constant(torch.full((channels, 1, *kernel), weight, dtype=fx.dtype(x)))
    return graph.call(aten.conv3d.default, x, filters, None, stride, padding, [1] * 3, channels)


# Cases.


@volume_pooling.cases
def _volume_pooling() -> Iterator[Case]:
    clip = randn(2, 3, 5, 6, 7)
    yield Case(nn.AvgPool3d(2), clip, extreme=True)
    yield Case(nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False), clip[0], traps=False)
    yield Case(nn.AvgPool3d((1, 2, 2), divisor_override=3), **varying(clip.shape, (2, 3, 5, 9, 7)))
    yield Case(nn.AdaptiveAvgPool3d((5, 2, 1)), clip, traps=False)
    yield values_only(nn.AvgPool3d((2, 3, 3), 2, 1, True, False), (clip * 1e12).long())
