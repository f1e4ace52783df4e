"""Activations that stock leaves on fallback kernels, right at huge, infinite and NaN inputs."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import randn

import xnnconfigs
from xnnconfigs import Builder, Config, Value, lowering
from xnnconfigs import Cause as Cause
from xnnconfigs import fx as fx
from xnnconfigs.testing import Case

aten = torch.ops.aten


@lowering(aten.log_sigmoid.default, name="activations.log_sigmoid")
def log_sigmoid(b: Builder, x: Value) -> Value:
    """logsigmoid."""
    return b.clamp(x, max=0) - b.log1p(b.exp(-b.abs(x)))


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


log_sigmoid.cases(lambda: [_extremes(F.logsigmoid)])
hardsigmoid.cases(lambda: [_extremes(F.hardsigmoid)])
glu.cases(lambda: [_extremes(partial(F.glu, dim=1))])
celu.cases(lambda: [_extremes(partial(F.celu, alpha=0.5))])


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [log_sigmoid, hardsigmoid, glu, celu]
