"""Resizing of images."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn, randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
_MOST_LINES = 2048


@lowering(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec, keeps_half=True)
def bilinear_resize(
    b: Builder, x: Value, size: Any, align_corners: bool, scales: Sequence[float] | None
) -> Value:
    """Lowers bilinear and 1-D linear resizing to a fixed size."""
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


@lowering(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default)
def antialiased_resize(
    b: Builder, x: Value, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Value:
    """Lowers bilinear and bicubic resizing with antialiasing, between fixed sizes.

    Each new row is a matmul with the rows in its window alone, so a NaN spreads as in eager.
    """
    is_fixed = not any(map(fx.is_dynamic, (*x.shape[2:], *size)))
    b.require(is_fixed, "its height or width is dynamic", Cause.DYNAMIC_SHAPE)
    b.require(sum(size) <= _MOST_LINES, f"it makes over {_MOST_LINES} rows and columns", Cause.COST)
    for dim, new, scale in zip((2, 3), size, scales, strict=True):
        old = x.shape[dim]
        if new == old:
            continue
        units = torch.eye(old, dtype=torch.float64).view(old, 1, 1, old)
        weights, reaches = (
            b.op(probe, [1, new], align_corners, None, scale).view(old, new).T
            for probe in (units, units.masked_fill(units > 0, torch.nan))
        )
        turned = b.transpose(x, 0, dim)
        rows, parts = b.reshape(b.contiguous(turned), (old, -1)), []
        for weight, reach in zip(weights, reaches, strict=True):
            first, last = reach.isnan().nonzero()[[0, -1], 0].tolist()
            parts.append(
                b.constant(weight[None, first : last + 1]) @ b.slice(rows, 0, first, last + 1)
            )
        x = b.transpose(b.reshape(b.concat(parts, 0), (new, *turned.shape[1:])), 0, dim)
    return x


# Cases.


@antialiased_resize.cases
def _antialiased_resize() -> Iterator[Case]:
    x, resized = randn(2, 3, 9, 14), partial(nn.functional.interpolate, antialias=True)
    yield Case(partial(resized, size=(4, 5), mode="bilinear"), x, extreme=True, traps=False)
    yield Case(partial(resized, scale_factor=(1.5, 0.3), mode="bicubic"), x, traps=False)
    batches = varying(x.shape, (5, 3, 9, 14), (1, 3, 9, 14))
    yield Case(
        partial(resized, size=(9, 1), mode="bilinear", align_corners=True), traps=False, **batches
    )


@bilinear_resize.cases
def _bilinear_resize() -> Iterator[Case]:
    x = randn(2, 3, 4, 5)
    yield Case(nn.Upsample(scale_factor=2, mode="bilinear"), x)
    yield Case(nn.Upsample((7, 3), mode="bilinear", align_corners=True), x, traps=False)
    yield Case(nn.Upsample(scale_factor=3, mode="linear"), x[0])
    yield Case(nn.Upsample(3, mode="linear", align_corners=True), x[0], traps=False)
    yield Case(nn.Upsample(scale_factor=1.3, mode="bilinear"), x, refused="whole size")
    heights = varying(x.shape, (2, 3, 8, 5), (2, 3, 2, 5))
    cornered = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    off = {"disable": ["dynamic_resize"]}
    yield Case(cornered, refused=Cause.DYNAMIC_SHAPE, options=off, **heights)
