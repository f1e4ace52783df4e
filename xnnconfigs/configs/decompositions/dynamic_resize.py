"""Bilinear resizing to a dynamic size. XNNPACK's own node has a fixed output size."""

import math
import operator
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten


@rewrite(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec, phase="decompose")
def dynamic_resize(graph: GraphEditor, node: Node) -> Node | None:
    """Resizes bilinearly to any dynamic size, also with align_corners, one axis after the other.

        interpolate(x)  ->  x[lower] * (1 - share) + x[upper] * share, along each axis

    The fallback kernels only copy whole rows and pixels, and the delegate blends them.
    """
    x, _, align_corners, scales = fx.arguments(node).values()
    if not is_float(x) or not any(map(fx.is_dynamic, fx.shape(node)[2:])):
        return None
    rank, dtype = len(fx.shape(x)), fx.dtype(x)
    olds, news = graph.sizes(x)[2:], _new_sizes(graph, node)
    image = graph.call(aten.permute.default, graph.cast(x, torch.float32), [0, *range(2, rank), 1])
    image = graph.call(aten.clone.default, image, memory_format=torch.contiguous_format)
    for axis in reversed(range(rank - 2)):
        scale = None if align_corners or not scales else scales[axis]
        places = _places(graph, olds[axis], news[axis], align_corners, scale)
        image = _blended(graph, image, axis + 1, places, olds[axis])
    return graph.cast(
        graph.call(aten.permute.default, image, [0, rank - 1, *range(1, rank - 1)]), dtype
    )


def _new_sizes(graph: GraphEditor, node: Node) -> list[int | Node | None]:
    x, sizes, _, scales = fx.arguments(node).values()
    if sizes:
        return list(sizes)

    def scaled(size: int | Node | None, scale: float) -> int | Node:
        if isinstance(size, int):
            return int(size * scale)
        if scale == int(scale):
            return graph.call(operator.mul, size, int(scale))
        return graph.call(
            math.trunc, graph.call(operator.mul, graph.call(torch.sym_float, size), scale)
        )

    return [scaled(*pair) for pair in zip(graph.sizes(x)[2:], scales, strict=True)]


def _places(
    graph: GraphEditor, old: object, new: object, align_corners: bool, scale: float | None
) -> Node:
    """Returns where each new line lies among the old ones, rounded as eager does."""
    call = graph.call
    olds, news = (call(aten.full.default, [1], size, dtype=torch.float32) for size in (old, new))
    numbers = call(aten.arange.default, new, dtype=torch.float32)
    if align_corners:
        gaps = call(aten.clamp.default, call(aten.sub.Tensor, news, 1), 1)
        step = call(aten.div.Tensor, call(aten.sub.Tensor, olds, 1), gaps)
        return call(aten.mul.Tensor, numbers, step)
    centres = call(aten.add.Tensor, numbers, 0.5)
    centres = call(
        aten.mul.Tensor, centres, 1 / scale if scale else call(aten.div.Tensor, olds, news)
    )
    return call(aten.clamp.default, call(aten.sub.Tensor, centres, 0.5), 0)


def _blended(graph: GraphEditor, image: Node, dim: int, places: Node, count: object) -> Node:
    call = graph.call
    last = call(aten.sub.Tensor, call(aten.full.default, [1], count, dtype=torch.int64), 1)
    lower = call(aten.minimum.default, graph.cast(places, torch.int64), last)
    upper = call(aten.minimum.default, call(aten.add.Tensor, lower, 1), last)
    share = call(aten.sub.Tensor, places, graph.cast(lower, torch.float32))
    share = call(aten.reshape.default, share, [-1, *[1] * (len(fx.shape(image)) - 1 - dim)])
    first, second = (call(aten.index_select.default, image, dim, at) for at in (lower, upper))
    first = call(aten.mul.Tensor, first, call(aten.rsub.Scalar, share, 1))
    return call(aten.add.Tensor, first, call(aten.mul.Tensor, second, share))


# Cases.


@dynamic_resize.cases
def _dynamic_resize() -> Iterator[Case]:
    def several(x: Tensor) -> list[Tensor]:
        doubled = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        back = F.interpolate(doubled, x.shape[2:], mode="bilinear", align_corners=True)
        return [doubled, back, F.interpolate(doubled, (x.shape[2] + 3, 4), mode="bilinear")]

    pictures = varying((2, 3, 4, 5), (2, 3, 9, 2), (2, 3, 2, 7))
    yield Case(several, delegates=None, **pictures)
