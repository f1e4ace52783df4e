"""Functions of one tensor."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn

from xnnconfigs import Builder, Case, Value, lowering

aten = torch.ops.aten
_UNARY = "abs neg floor ceil exp log sin cos tanh sigmoid hardswish".split()
_ACTIVATIONS = "gelu silu elu leaky_relu prelu".split()


@lowering(*(getattr(aten, name).default for name in _UNARY), keeps_half=True)
def unary(b: Builder, x: Value) -> Value:
    """Lowers abs, neg, floor, ceil, exp, log, sin, cos, tanh, sigmoid and hardswish.

    sin and cos lose accuracy beyond 1e6, and denormal numbers count as 0.
    """
    return getattr(b, b.op.overloadpacket.__name__)(x)


@lowering(aten.clamp.default, aten.hardtanh.default, aten.relu.default, keeps_half=True)
def clamp(b: Builder, x: Value, low: float | None = 0, high: float | None = None) -> Value:
    """Lowers clamp with numbers, hardtanh and relu."""
    return b.clamp(x, low, high)


@lowering(*(getattr(aten, name).default for name in _ACTIVATIONS), keeps_half=True)
def activation(b: Builder, x: Value, *settings: Any, approximate: str = "none") -> Value:
    """Lowers gelu, silu, elu, selu, leaky_relu and prelu."""
    if b.op is aten.gelu.default:
        return b.gelu(x, approximate)
    if b.op is aten.silu.default:
        return x * b.sigmoid(x)
    if b.op is aten.elu.default:
        alpha, scale, input_scale = settings
        b.require(input_scale == 1, "its input scale is not 1")
        return b.elu(b.cast(x, torch.float32), alpha) * scale
    (slope,) = settings
    if isinstance(slope, Value):
        slope = b.reshape(slope, (-1, *[1] * (x.ndim - 2)) if x.ndim else ())
    return b.leaky_relu(x, slope)


@lowering(aten.softplus.default)
def softplus(b: Builder, x: Value, beta: float, threshold: float) -> Value:
    """Lowers softplus with a threshold of at least 16, where the threshold no longer shows."""
    b.require(threshold >= 16, f"its threshold {threshold} is below 16")
    b.require(beta != 0, "its beta is 0")
    scaled = x * beta
    return (b.clamp(scaled, min=0) + b.log1p(b.exp(-b.abs(scaled)))) / beta


@lowering(aten.mish.default)
def mish(b: Builder, x: Value) -> Value:
    """Lowers mish in terms of sigmoid(x), which saves the logarithm."""
    sigmoid = b.sigmoid(x)
    ratio = sigmoid * (2 - sigmoid)
    return x * (ratio / (2 - ratio))


# Cases.


@softplus.cases
def _softplus() -> Iterator[Case]:
    yield Case(F.softplus, randn(2, 4, 3, 6), extreme=True)
    yield Case(lambda x: F.softplus(x, 3).log(), randn(8) - 10, traps=False)  # Tiny results count.
    yield Case(lambda x: F.softplus(x, threshold=1), randn(8), refused="below 16")


mish.cases(lambda: [Case(F.mish, randn(2, 4, 3, 6), extreme=True)])


@unary.cases
def _unary() -> Iterator[Case]:
    functions = [getattr(aten, name) for name in _UNARY if name not in ("sin", "cos")]
    yield Case(lambda x: (x.sin(), x.cos()), randn(8, 4), more=[randn(8, 4) * 1e5])
    yield Case(lambda x: [f(x) for f in functions], randn(8, 4), extreme=True, traps=False)
    yield Case(torch.log, randn(8), more=[torch.logspace(-37, 38.5, 8)])
    yield Case(lambda x: x.sigmoid().log().exp(), randn(2, 3, 4, 5))


@clamp.cases
def _clamp() -> Iterator[Case]:
    def several(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return x.relu(), F.relu6(x), x.clamp(max=0.5), x.clamp(1, -1), (x * 2).relu()

    yield Case(several, randn(2, 3, 4, 5), extreme=True)


@activation.cases
def _activation() -> Iterator[Case]:
    yield Case(F.gelu, randn(8, 4), more=[randn(8, 4) * 1e30])  # Eager's own gelu(inf) is NaN.
    for function in (torch.nn.GELU("tanh"), F.silu, F.selu, F.leaky_relu):
        yield Case(function, randn(8, 4), extreme=True, traps=False)
    yield Case(torch.nn.Sequential(torch.nn.PReLU(3), torch.nn.GELU()), randn(2, 3, 4, 5))
