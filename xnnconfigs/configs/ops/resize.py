"""Resizing of images."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten


@lowering(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec, keeps_half=True)
def bilinear_resize(
    b: Builder, x: Value, size: Any, align_corners: bool, scales: Sequence[float] | None
) -> Value:
    """Bilinear and 1-D linear resizing to a fixed size."""
    if scales:
        size = [n * b.fixed(scale, "scale") for n, scale in zip(x.shape[2:], scales, strict=True)]
        is_fixed = not any(map(fx.is_dynamic, size))
        b.require(is_fixed, "its output size is dynamic", Cause.DYNAMIC_SHAPE)
        whole = all(length == int(length) for length in size)
        b.require(whole or align_corners, "its scale does not give a whole size")
        size = [int(length) for length in size]
    if x.ndim == 3:
        return b.squeeze(b.resize_bilinear(b.unsqueeze(x, 2), [1, *size], align_corners), 2)
    return b.resize_bilinear(x, size, align_corners)


# Cases.


@bilinear_resize.cases
def _bilinear_resize() -> Iterator[Case]:
    x = randn(2, 3, 4, 5)
    yield Case(nn.Upsample(scale_factor=2, mode="bilinear"), x)
    yield Case(nn.Upsample((7, 3), mode="bilinear", align_corners=True), x, traps=False)
    yield Case(nn.Upsample(scale_factor=3, mode="linear"), x[0])
    yield Case(nn.Upsample(3, mode="linear", align_corners=True), x[0], traps=False)
    yield Case(nn.Upsample(scale_factor=1.3, mode="bilinear"), x, refused="whole size")
    heights = varying(x.shape, (2, 3, 8, 5), (2, 3, 2, 5))
    yield Case(nn.Upsample(scale_factor=2, mode="bilinear"), refused=Cause.DYNAMIC_SHAPE, **heights)
