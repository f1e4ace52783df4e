"""Maxima and minima over axes. XNNPACK's pooling would drop NaN, so halves are compared instead."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.ops.flip_repeat import as_rows
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
_MINIMA = (aten.amin.default, aten.min.dim, aten.min.default)
_LONGEST_DYNAMIC = 4096


@dataclass(frozen=True)
class _Extremum:
    better: Callable[[Builder, Value, Value], Value]
    worst: float


_UP = _Extremum(partial(Builder.maximum, ordinary=True), -math.inf)
_DOWN = _Extremum(partial(Builder.minimum, ordinary=True), math.inf)


def extreme_of(b: Builder, x: Value, dims: Sequence[int], direction: _Extremum = _UP) -> Value:
    """Returns the maximum or minimum over some axes, which it keeps."""
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    for dim in dims:
        x = _at_its_bound(b, x, dim, direction.worst)
    dims = sorted(dim for dim in set(dims) if x.shape[dim] > 1)
    if not dims:
        return x
    if sum(map(fx.is_dynamic, x.shape)) < 2:
        x, dims = as_rows(b, x, dims), [0]
    best = x
    for dim in dims:
        while (size := best.shape[dim]) > 1:  # The halves of an odd size share their middle.
            halves = b.slice(best, dim, 0, size - size // 2), b.slice(best, dim, size // 2)
            best = direction.better(b, *halves)
    nans = b.sum(b.clamp(x, 0, 0), dims)  # 0, unless the comparisons may have dropped a NaN.
    return b.reshape(best + nans, shape)


def _at_its_bound(b: Builder, x: Value, dim: int, filler: float) -> Value:
    if not fx.is_dynamic(x.shape[dim]):
        return x
    most = b.upper_bound(x.shape[dim])
    reason = f"its axis is dynamic, and may be longer than {_LONGEST_DYNAMIC}"
    b.require(most <= _LONGEST_DYNAMIC, reason, Cause.DYNAMIC_SHAPE, "Lower that Dim's max.")
    return b.slice(b.pad(x, dim, 0, most, filler), dim, 0, most)


@lowering(aten.amax.default, aten.max.dim, aten.max.default, *_MINIMA)
def extreme(
    b: Builder, x: Value, dims: Sequence[int] | int = (), keepdim: bool = False
) -> Value | tuple[Value, None]:
    """Lowers amax, amin, and the values of max and min. A dynamic axis always costs its bound."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = [dim % x.ndim for dim in named] if x.ndim else []
    result = extreme_of(b, x, axes, _DOWN if b.op in _MINIMA else _UP)
    if not keepdim:
        result = b.squeeze(result, *axes)
    return (result, None) if b.op in (aten.max.dim, aten.min.dim) else result


@lowering(*(getattr(aten, f"adaptive_max_pool{axes}d").default for axes in (1, 2, 3)))
def adaptive_max_pool(b: Builder, x: Value, sizes: Sequence[int]) -> tuple[Value, None]:
    """Lowers adaptive max pooling without indices. A dynamic axis can be pooled to size 1."""
    for dim, new in enumerate(sizes, x.ndim - len(sizes)):
        old = x.shape[dim]
        if b.fixed(new, "size") == 1:
            x = extreme_of(b, x, [dim])
            continue
        b.require(not fx.is_dynamic(old), "its size is dynamic", Cause.DYNAMIC_SHAPE)
        if old % new == 0:
            cells = b.reshape(x, (*x.shape[:dim], new, old // new, *x.shape[dim + 1 :]))
            x = b.squeeze(extreme_of(b, cells, [dim + 1]), dim + 1)
        else:
            spans = ((i * old // new, -(-(i + 1) * old // new)) for i in range(new))
            x = b.concat([extreme_of(b, b.slice(x, dim, *span), [dim]) for span in spans], dim)
    return x, None


# Cases.


def _lengths(most: int = 9) -> dict[str, Any]:
    return varying((2, 3, 4), (2, 3, most), (2, 3, 2), from_zero=True)


@extreme.cases
def _extreme_cases() -> Iterator[Case]:
    x = randn(2, 3, 4, 7)
    yield Case(lambda x: (x.amax((1, 3)), x.min(-1, True)[0]), x, extreme=True)
    yield Case(lambda x: (x.max(), x.amin(), x.max(0).values), x, traps=False)
    yield Case(lambda x: (x.amax(-1) - 9, (x + 9).amin((1, 2))), **_lengths())
    yield Case(lambda x: x.amax(-1), refused="longer", **_lengths(9000))
    yield Case(lambda x: x.min(1), x, refused=Cause.DTYPE)


@adaptive_max_pool.cases
def _adaptive_max_pool() -> Iterator[Case]:
    yield Case(lambda x: F.adaptive_max_pool2d(x, (2, 3)), randn(2, 3, 6, 7), extreme=True)
    yield Case(lambda x: F.adaptive_max_pool1d(x, 1), **_lengths())
