"""Activations that stock leaves on fallback kernels, right at huge, infinite and NaN inputs."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import randn

import xnnconfigs
from xnnconfigs import Builder, Cause, Config, Value, fx, lowering
from xnnconfigs.testing import Case

aten = torch.ops.aten


def _log1p_of_fraction(b: Builder, x: Value) -> Value:
    """log(1 + x) for x in [0, 1]. The second term gives back what the sum rounds away."""
    total = x + 1
    return b.log(total, ordinary=True) - (total - 1 - x) / total


def _softplus(b: Builder, x: Value) -> Value:
    return b.clamp(x, min=0) + _log1p_of_fraction(b, b.exp(-b.abs(x)))


@lowering(aten.softplus.default, name="activations.softplus")
def softplus(b: Builder, x: Value, beta: float, threshold: float) -> Value:
    """softplus. From a threshold of 16 on, the switch to a straight line is below rounding."""
    b.require(threshold >= 16, f"its threshold {threshold} is below 16")
    b.require(beta != 0, "its beta is 0")
    return _softplus(b, x * beta) / beta


@lowering(aten.mish.default, name="activations.mish")
def mish(b: Builder, x: Value) -> Value:
    """mish, with tanh(softplus(x)) written in terms of sigmoid(x), which saves the logarithm."""
    sigmoid = b.sigmoid(x)
    ratio = sigmoid * (2 - sigmoid)
    return x * (ratio / (2 - ratio))


@lowering(aten.log_sigmoid.default, name="activations.log_sigmoid")
def log_sigmoid(b: Builder, x: Value) -> Value:
    """logsigmoid."""
    return -_softplus(b, -x)


@lowering(aten._log_softmax.default, name="activations.log_softmax")
def log_softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    """log_softmax over a fixed axis. log(softmax(x)) would give -inf far below the maximum."""
    b.require(x.ndim, "its input has no axes", Cause.RANK)
    b.require(not fx.is_dynamic(x.shape[dim]), "its axis is dynamic", Cause.DYNAMIC_SHAPE)
    rows = b.transpose(x, dim, -1)
    width, largest = rows.shape[-1], rows
    if width > 1:  # Pooling is XNNPACK's only maximum.
        image = b.reshape(rows, (-1, 1, 1, width))
        largest = b.reshape(b.max_pool2d(image, (1, width), (1, width)), (*rows.shape[:-1], 1))
    shifted = rows - largest
    return b.transpose(shifted - b.log(b.sum(b.exp(shifted), [-1])), dim, -1)


@lowering(aten.hardsigmoid.default, name="activations.hardsigmoid")
def hardsigmoid(b: Builder, x: Value) -> Value:
    """hardsigmoid."""
    return b.clamp(x * (1 / 6) + 0.5, 0, 1)


@lowering(aten.glu.default, name="activations.glu")
def glu(b: Builder, x: Value, dim: int) -> Value:
    """glu over a fixed axis."""
    half = b.fixed(x.shape[dim], "axis") // 2
    return b.slice(x, dim, 0, half) * b.sigmoid(b.slice(x, dim, half))


@lowering(aten.celu.default, name="activations.celu")
def celu(b: Builder, x: Value, alpha: float) -> Value:
    """celu with a positive alpha."""
    b.require(alpha > 0, "its alpha is not positive")
    return b.elu(x / alpha) * alpha


def _extremes(function: object, **more: object) -> Case:
    return Case(function, randn(2, 4, 3, 6), extreme=True, **more)  # type: ignore[arg-type]


@softplus.cases
def _softplus_cases() -> Iterator[Case]:
    yield _extremes(F.softplus)
    yield _extremes(partial(F.softplus, beta=3), traps=False)
    yield Case(lambda x: F.softplus(x).log(), randn(8) - 30)  # Tiny results keep their digits.
    yield Case(partial(F.softplus, threshold=1), randn(8), refused="below 16")


@log_softmax.cases
def _log_softmax_cases() -> Iterator[Case]:
    rows = {0: torch.export.Dim("rows", max=9)}
    yield _extremes(partial(F.log_softmax, dim=-1))
    yield _extremes(partial(F.log_softmax, dim=1), traps=False)
    yield Case(partial(F.log_softmax, dim=1), randn(3, 5), more=[randn(9, 5) * 500], dynamic=rows)
    yield Case(
        partial(F.log_softmax, dim=0), randn(3, 5), dynamic=rows, refused=Cause.DYNAMIC_SHAPE
    )


mish.cases(lambda: [_extremes(F.mish)])
log_sigmoid.cases(lambda: [_extremes(F.logsigmoid)])
hardsigmoid.cases(lambda: [_extremes(F.hardsigmoid)])
glu.cases(lambda: [_extremes(partial(F.glu, dim=1))])
celu.cases(lambda: [_extremes(partial(F.celu, alpha=0.5))])


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [softplus, mish, log_sigmoid, log_softmax, hardsigmoid, glu, celu]
