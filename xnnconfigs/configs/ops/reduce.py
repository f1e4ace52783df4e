"""Sums, means, variances and softmax over any axes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import randn

from xnnconfigs import Builder, Case, Cause, Value, fx, lowering
from xnnconfigs.configs.ops.min_max import extreme_of
from xnnconfigs.configs.samples import batch_and_length, varying

aten = torch.ops.aten


@lowering(aten.sum.dim_IntList, aten.mean.dim, aten.mean.default, keeps_half=True)
def reduce(
    b: Builder,
    x: Value,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    """Lowers sum and mean over any axes, fixed or dynamic. They accumulate in float32."""
    combine = b.sum if b.op is aten.sum.dim_IntList else b.mean
    return combine(b.cast(x, dtype or x.dtype), dims or range(x.ndim), keepdim)


_SPREADS = (aten.var, aten.std, aten.var_mean, aten.std_mean)


@lowering(*(op for packet in _SPREADS for op in (packet.default, packet.dim, packet.correction)))
def variance(
    b: Builder, x: Value, *args: Any, correction: float | None = None, keepdim: bool = False
) -> Value | tuple[Value, Value]:
    """Lowers var, std, var_mean and std_mean. The mean is subtracted before squaring."""
    packet, dims = b.op.overloadpacket, None
    if b.op is packet.default:
        (correction,) = args
    elif b.op is packet.dim:
        dims, correction, keepdim = args
    else:
        (dims,) = args
    axes = list(dims or range(x.ndim)) if x.ndim else []
    lost = 1.0 if correction is None else float(b.fixed(correction, "correction"))
    mean = b.mean(x, axes)
    centered = x - mean
    centered -= b.mean(centered, axes)  # What the first mean lost matters when it is large.
    count = math.prod(x.shape[axis] for axis in axes)
    if fx.is_dynamic(count):
        freedom = b.clamp(b.sum(b.full_like(x, 1.0, axes), axes) - lost, min=0)
        spread = b.sum(b.square(centered), axes) / freedom
    else:
        spread = b.mean(b.square(centered), axes) / (max(count - lost, 0) / count)
    if packet in (aten.std, aten.std_mean):
        spread = b.sqrt(spread)
    if not keepdim:
        spread, mean = b.squeeze(spread, *axes), b.squeeze(mean, *axes)
    return (spread, mean) if packet in (aten.var_mean, aten.std_mean) else spread


@lowering(aten._softmax.default)
def softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    """Lowers softmax over any axis, which may be empty."""
    return b.softmax(x, dim)


@lowering(aten._log_softmax.default)
def log_softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    """Lowers log_softmax over any axis. It stays finite far below the maximum."""
    b.require(x.ndim, "its input has no axes", Cause.RANK)
    dim %= x.ndim
    shifted = x - extreme_of(b, x, [dim])
    return shifted - b.log(b.sum(b.exp(shifted), [dim]))


# Cases.


@log_softmax.cases
def _log_softmax() -> Iterator[Case]:
    yield Case(lambda x: [x.log_softmax(dim) for dim in (1, -1)], randn(2, 4, 3, 6), extreme=True)
    lengths = varying((3, 5), (9, 5), (0, 5), from_zero=True)
    yield Case(lambda x: [(x * 500).log_softmax(dim) for dim in (0, 1)], **lengths)


@reduce.cases
def _reduce() -> Iterator[Case]:
    def several(x: torch.Tensor) -> list[torch.Tensor]:
        axes = (0, 1, -1, (0, 2), (1, 2))
        return [x.sum(), x.mean(), *(f(x, a) for a in axes for f in (torch.sum, torch.mean))]

    yield Case(several, randn(2, 3, 4, 5))
    yield Case(several, **batch_and_length(5))
    yield Case(lambda x: x.sum(-1).floor(), (randn(64, 41) > 0).float(), traps=False)
    yield Case(
        lambda x: torch.conv2d(x.mean((2, 3), True), torch.ones(1, 1, 1, 1)), randn(2, 1, 1, 41)
    )


@softmax.cases
def _softmax() -> Iterator[Case]:
    yield Case(lambda x: [x.softmax(dim) for dim in range(4)], randn(2, 3, 4, 5), extreme=True)


@variance.cases
def _variance() -> Iterator[Case]:
    def several(x: torch.Tensor) -> list[torch.Tensor]:
        return [x.var(), x.std((1, 2), False, True), *torch.var_mean(x, -1, correction=2)]

    yield Case(several, randn(2, 3, 4, 5))
    yield Case(lambda x: (x.std(0), x.var(1)), randn(70, 1) + 1e4, traps=False)
    yield Case(several, **batch_and_length(5))
