"""Lowerings of unfold and as_strided."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering

aten = torch.ops.aten
_MOST_PIECES = 64


@lowering(aten.unfold_copy.default, keeps_half=True)
def unfold(b: Builder, x: Value, dim: int, size: int, step: int) -> Value:
    """Lowers Tensor.unfold along a fixed axis."""
    b.require(x.ndim, "its input has no axes", Cause.RANK)
    dim %= x.ndim
    b.require(not fx.is_dynamic(x.shape[dim]), "its axis is dynamic", Cause.DYNAMIC_SHAPE)
    count = (x.shape[dim] - b.fixed(size, "size")) // b.fixed(step, "step") + 1
    shifts = -(-size // step)
    b.require(min(count, shifts) <= _MOST_PIECES, "its windows overlap too much", Cause.COST)
    if count <= shifts:
        parts = [b.slice(x, dim, at * step, at * step + size) for at in range(count)]
        windows = b.concat([b.unsqueeze(part, dim) for part in parts], dim)
    else:  # A window is a few steps side by side.
        length = (count + shifts - 1) * step
        x = b.slice(b.pad(x, dim, 0, max(length - x.shape[dim], 0)), dim, 0, length)
        steps = b.reshape(x, (*x.shape[:dim], length // step, step, *x.shape[dim + 1 :]))
        parts = [b.slice(steps, dim, at, at + count) for at in range(shifts)]
        parts[-1] = b.slice(parts[-1], dim + 1, 0, size - (shifts - 1) * step)
        windows = b.concat(parts, dim + 1)
    return b.permute(windows, [*(d for d in range(windows.ndim) if d != dim + 1), dim + 1])


@lowering(aten.as_strided_copy.default, keeps_half=True)
def restrided(
    b: Builder, x: Value, sizes: Sequence[int], strides: Sequence[int], offset: int | None
) -> Value:
    """Lowers the as_strided with which global pooling marks its result as channels-last."""
    is_pixel = x.ndim > 2 and set(x.shape[2:]) == {1} and tuple(sizes) == x.shape
    steps = zip(x.shape, strides, (*x.shape[1:2], 1), strict=False)
    is_same = is_pixel and not offset and all(n == 1 or got == want for n, got, want in steps)
    b.require(is_same, "its strides are not those of its input")
    return x


# Cases.


@unfold.cases
def _unfold() -> Iterator[Case]:
    def windows(x: torch.Tensor) -> list[torch.Tensor]:
        return [(x * 2).unfold(2, *window) * 3 for window in ((5, 2), (3, 3), (2, 5), (20, 1))]

    yield Case(windows, randn(2, 3, 22, 4), extreme=True)
    lengths = {2: Dim.DYNAMIC(min=21, max=40)}
    yield Case(windows, randn(2, 3, 22), dynamic=lengths, refused=Cause.DYNAMIC_SHAPE)


@restrided.cases
def _restrided() -> Iterator[Case]:
    def pooled(x: torch.Tensor) -> torch.Tensor:
        return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).sin()

    yield Case(pooled, randn(2, 4, 5, 3), traps=False)
