"""Bicubic resizing, one axis at a time, as four weighted copies of the image."""

import math
from collections.abc import Iterator
from fractions import Fraction

import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten
_SHARPNESS = -0.75  # PyTorch's choice of the cubic.
_MARGIN = 2


@rewrite(
    aten.upsample_bicubic2d.vec,
    name="vision.bicubic",
    before=["fixed_moves"],
    requires=["fixed_moves", "fixed_indices"],
)
def bicubic(graph: GraphEditor, node: Node) -> Node | None:
    """Bicubic resizing between fixed sizes."""
    x, _, align_corners, scales = fx.arguments(node).values()
    dtype, olds, news = fx.dtype(x), fx.shape(x)[2:], fx.shape(node)[2:]
    if dtype not in (torch.float32, torch.float16, torch.bfloat16) or olds == news:
        return None
    if any(map(fx.is_dynamic, (*olds, *news))):
        raise Refusal("its height or width is dynamic", Cause.DYNAMIC_SHAPE)
    x = graph.call(aten._to_copy.default, x, dtype=torch.float32)
    x = graph.call(aten.replication_pad2d.default, x, [_MARGIN] * 4)
    for axis in (1, 0):  # The width first, while there are fewer rows of short runs to copy.
        old, new = olds[axis], news[axis]
        if align_corners:
            step, shift = Fraction(old - 1, max(new - 1, 1)), Fraction(0)
        else:
            step, shift = (
                1 / Fraction(scales[axis]) if scales else Fraction(old, new),
                Fraction(1, 2),
            )
        x = _resampled(graph, x, 2 + axis, new, step, shift)
    return graph.call(aten._to_copy.default, x, dtype=dtype)


def _resampled(
    graph: GraphEditor, x: Node, dim: int, count: int, step: Fraction, shift: Fraction
) -> Node:
    # Exact places are regular, which keeps the pieces few. The weights round as eager's do.
    places = torch.tensor([math.floor((n + shift) * step - shift) for n in range(count)])
    beyond = (torch.arange(count) + float(shift)) * float(step) - float(shift) - places
    total = None
    for tap in (-1, 0, 1, 2):
        weights = _cubic((beyond - tap).abs()).reshape(-1, *[1] * (3 - dim))
        taken = graph.call(
            aten.index_select.default, x, dim, graph.constant(places + tap + _MARGIN)
        )
        term = graph.call(aten.mul.Tensor, taken, graph.constant(weights))
        total = graph.call(aten.add.Tensor, total, term) if total else term
    assert total
    return total


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, near, far)


@bicubic.cases
def _bicubic() -> Iterator[Case]:
    x = randn(2, 3, 6, 7)
    doubling = nn.Upsample(scale_factor=2, mode="bicubic")
    yield Case(doubling, x)
    yield Case(nn.Upsample(scale_factor=(1.5, 0.7), mode="bicubic"), x, traps=False)
    yield Case(nn.Upsample((11, 1), mode="bicubic", align_corners=True), x, traps=False)
    yield Case(doubling, x, dynamic={2: Dim("height", max=9)}, refused=Cause.DYNAMIC_SHAPE)
