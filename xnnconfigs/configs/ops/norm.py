"""Normalization. The mean is taken out before squaring, and all of it runs in float32."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, randn

from xnnconfigs import Builder, Case, Cause, Value, lowering
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
Affine = Value | None


def _affine(b: Builder, x: Value, weight: Affine, bias: Affine, shape: Sequence[int]) -> Value:
    x = x * b.reshape(weight, shape) if weight else x
    return x + b.reshape(bias, shape) if bias else x


def _by_channel(x: Value) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


@lowering(aten.native_layer_norm.default)
def layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Affine, bias: Affine, eps: float
) -> tuple[Value, None, None]:
    """Lowers layer norm over any trailing axes."""
    return _affine(b, b.normalize(x, x.ndim - len(shape), eps), weight, bias, shape), None, None


@lowering(aten.rms_norm.default)
def rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Affine, eps: float | None
) -> Value:
    """Lowers RMS norm over any trailing axes."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(b, b.normalize(x, x.ndim - len(shape), eps, center=False), weight, None, shape)


@lowering(aten.native_group_norm.default)
def group_norm(
    b: Builder, x: Value, weight: Affine, bias: Affine, *args: Any
) -> tuple[Value, None, None]:
    """Lowers group norm."""
    groups, eps = args[-2:]
    width = b.fixed(x.shape[1], "width") // groups
    grouped = b.reshape(x, (x.shape[0], groups, width, *x.shape[2:]))
    normal = b.reshape(b.normalize(grouped, 2, eps), x.shape)
    return _affine(b, normal, weight, bias, _by_channel(x)), None, None


@lowering(aten.instance_norm.default)
def instance_norm(b: Builder, x: Value, weight: Affine, bias: Affine, *args: Any) -> Value:
    """Lowers instance norm."""
    mean, variance, use_input, _, eps, _ = args
    if not use_input:
        return _by_statistics(b, x, weight, bias, mean, variance, eps)
    b.require(mean is None, "it updates running statistics", Cause.ARGUMENT, "Call eval().")
    return _affine(b, b.normalize(x, 2, eps), weight, bias, _by_channel(x))


def _by_statistics(
    b: Builder, x: Value, weight: Affine, bias: Affine, mean: Value, variance: Value, eps: float
) -> Value:
    scale = b.rsqrt(variance + eps) * (weight or 1)
    return _affine(b, x, scale, (bias or 0) - mean * scale, _by_channel(x))


@lowering(aten._native_batch_norm_legit_no_training.default)
def batch_norm(b: Builder, x: Value, *args: Any) -> tuple[Value, None, None]:
    """Lowers batch norm with fixed statistics, and folds it into a convolution or linear."""
    weight, bias, mean, variance, _, eps = args
    return _by_statistics(b, x, weight, bias, mean, variance, eps), None, None


# Cases.


def _with_weights(module: nn.Module) -> nn.Module:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def _batch_and_length() -> dict[str, Any]:
    return varying((2, 4, 3, 8), (4, 4, 9, 8), (1, 4, 2, 8))


@layer_norm.cases
def _layer_norm() -> Iterator[Case]:
    norm = _with_weights(nn.LayerNorm(8))
    yield Case(_with_weights(nn.LayerNorm([4, 5])), randn(2, 3, 4, 5))
    yield Case(norm, **_batch_and_length())
    yield Case(norm, randn(3, 8).round() + 1024, traps=False)
    yield Case(nn.LayerNorm(8).half(), randn(3, 8).half() * 2000, traps=False)
    yield Case(nn.Sequential(norm, nn.Linear(8, 3)), randn(3, 8), nodes={"Multiply": 1})


@rms_norm.cases
def _rms_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.RMSNorm(5)), randn(2, 3, 4, 5))
    yield Case(nn.RMSNorm(8), randn(3, 8) / 1000)
    yield Case(nn.RMSNorm(8, 1e-6), **_batch_and_length())
    yield Case(nn.RMSNorm(8).half(), randn(3, 8).half() * 2000, traps=False)


@group_norm.cases
def _group_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.GroupNorm(2, 4)), randn(2, 4, 3, 5) + 10)
    yield Case(nn.GroupNorm(2, 4), **_batch_and_length())
    for groups in (2, 6):
        line = nn.Sequential(nn.Conv1d(3, 6, 1), _with_weights(nn.GroupNorm(groups, 6)))
        yield Case(line, **varying((2, 3, 7), (2, 3, 9), (2, 3, 2), from_zero=True))


@instance_norm.cases
def _instance_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.InstanceNorm2d(4, affine=True)), randn(2, 4, 3, 5) + 10)
    yield Case(nn.InstanceNorm2d(4), **_batch_and_length())


@batch_norm.cases
def _batch_norm() -> Iterator[Case]:
    norm, x = _with_weights(nn.BatchNorm2d(4)), randn(2, 4, 5, 5)
    yield Case(norm, x)
    block = nn.Sequential(nn.Conv2d(4, 4, 3), norm)
    yield Case(block, x, nodes={"Multiply": 0, "Add": 0}, traps=False)
