"""flip and repeat."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
_BLOCK = 5  # One XNNPACK node joins this many parts.
_MOST_SINGLES = 25


@lowering(aten.flip.default, keeps_half=True)
def flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    """Lowers flip along fixed axes."""
    for dim in dims if x.ndim else ():
        b.require(not fx.is_dynamic(x.shape[dim]), "its axis is dynamic", Cause.DYNAMIC_SHAPE)
        x = _flipped(b, x, dim % x.ndim)
    return x


def as_rows(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    """A matrix with a row for each place on these fixed axes. Whole rows are fast to copy."""
    others = [dim for dim in range(x.ndim) if dim not in dims]
    sizes = [math.prod(x.shape[dim] for dim in part) for part in (dims, others)]
    return b.reshape(b.permute(x, [*dims, *others]), sizes)


def _flipped(b: Builder, x: Value, dim: int) -> Value:
    has_rows = sum(map(fx.is_dynamic, x.shape)) < 2
    if x.shape[dim] <= _BLOCK or (x.shape[dim] <= _MOST_SINGLES and not has_rows):
        return _flipped_singly(b, x, dim)
    b.require(has_rows, "it is long, and two axes are dynamic", Cause.DYNAMIC_SHAPE)
    order = [dim, *(d for d in range(x.ndim) if d != dim)]
    rows = _flipped_rows(b, as_rows(b, x, [dim]))
    turned = b.reshape(rows, [x.shape[d] for d in order])
    return b.permute(turned, [order.index(d) for d in range(x.ndim)])


def _flipped_singly(b: Builder, x: Value, dim: int) -> Value:
    return b.concat([b.slice(x, dim, at, at + 1) for at in reversed(range(x.shape[dim]))], dim)


def _flipped_rows(b: Builder, x: Value) -> Value:
    """Many rows are flipped as blocks, and within each block."""
    count, width = x.shape
    if count <= _MOST_SINGLES:
        return _flipped_singly(b, x, 0)
    if rest := count % _BLOCK:
        return b.concat([_flipped_rows(b, part) for part in (x[rest:], x[:rest])], 0)
    blocks = _flipped_singly(b, b.reshape(x, (count // _BLOCK, _BLOCK, width)), 1)
    return b.reshape(_flipped_rows(b, b.reshape(blocks, (count // _BLOCK, -1))), x.shape)


@lowering(aten.repeat.default, keeps_half=True)
def repeat(b: Builder, x: Value, repeats: Sequence[int]) -> Value:
    """Lowers repeat and tile, for a fixed number of times."""
    while x.ndim < len(repeats):
        x = b.unsqueeze(x, 0)
    for dim, count in enumerate(repeats):
        x = _repeated(b, x, dim, b.fixed(count, "count"))
    return x


def _repeated(b: Builder, x: Value, dim: int, count: int) -> Value:
    if x.shape[dim] == 1:
        return b.expand(x, [count if d == dim else -1 for d in range(x.ndim)])
    if count <= _BLOCK:
        return b.concat([x] * count, dim)
    half = _repeated(b, x, dim, count // 2)
    return b.concat([half, half, *[x] * (count % 2)], dim)


# Cases.


@flip.cases
def _flip() -> Iterator[Case]:
    yield Case(lambda x: (x * 2).flip(1, 3), randn(2, 3, 4, 7), extreme=True)
    yield Case(lambda x: (x * 2).flip(1), **varying((2, 263, 3), (9, 263, 3), from_zero=True))
    rows = varying((3, 4), (9, 4), from_zero=True)
    yield Case(lambda x: (x * 2).flip(0), refused=Cause.DYNAMIC_SHAPE, **rows)


@repeat.cases
def _repeat() -> Iterator[Case]:
    yield Case(lambda x: (x * 2).repeat(1, 2, 13, 3), randn(2, 3, 4, 1), extreme=True)
    yield Case(lambda x: (x * 2).repeat(2, 3, 1), **varying((2, 3), (9, 3), from_zero=True))
