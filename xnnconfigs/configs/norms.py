"""Normalization. The mean is taken out before squaring, and all of it runs in float32."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Builder, Cause, GraphEditor, Value, fx, lowering, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten
Affine = Value | None
_LANES = 64


def _normalize(b: Builder, x: Value, first: int, eps: float, center: bool = True) -> Value:
    """Over the axes from `first` on."""
    shape, dims = x.shape, list(range(first, x.ndim))
    rows, width = math.prod(shape[:first]), math.prod(shape[first:])
    # A decoder's RMS norm mostly sees one row, where each further node costs more than it saves.
    fewest_nodes = not center and fx.is_dynamic(rows)
    if sum(map(fx.is_dynamic, shape)) <= 1 and not fx.is_dynamic(width) and not fewest_nodes:
        lanes = math.gcd(width, _LANES)  # In this shape, the means are vector sums with no copy.
        x, dims = b.reshape(x, (rows, 1, width // lanes, lanes)), [2, 3]
    if center:
        x -= b.mean(x, dims)
        x -= b.mean(x, dims)  # What the first mean lost to rounding matters when it is large.
    scale = b.rsqrt(b.mean(b.square(x), dims) + eps, ordinary=b.fixed(eps, "eps") > 1e-30)
    return b.reshape(x * scale, shape)


def _affine(b: Builder, x: Value, weight: Affine, bias: Affine, shape: Sequence[int]) -> Value:
    x = x * b.reshape(weight, shape) if weight else x
    return x + b.reshape(bias, shape) if bias else x


def _by_channel(x: Value) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


def _with_weights(module: nn.Module) -> nn.Module:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def _batch_and_length() -> dict[str, Any]:
    sizes = {0: Dim("batch", min=1, max=4), 2: Dim("length", min=2, max=9)}
    return {"inputs": randn(2, 4, 3, 8), "more": [randn(4, 4, 9, 8)], "dynamic": sizes}


@lowering(aten.native_layer_norm.default)
def layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Affine, bias: Affine, eps: float
) -> tuple[Value, None, None]:
    """Layer norm over any trailing axes."""
    return _affine(b, _normalize(b, x, x.ndim - len(shape), eps), weight, bias, shape), None, None


@layer_norm.cases
def _layer_norm() -> Iterator[Case]:
    norm = _with_weights(nn.LayerNorm(8))
    yield Case(_with_weights(nn.LayerNorm([4, 5])), randn(2, 3, 4, 5))
    yield Case(norm, **_batch_and_length())
    yield Case(norm, randn(3, 8).round() + 1024, traps=False)
    yield Case(nn.LayerNorm(8).half(), randn(3, 8).half() * 2000, traps=False)
    yield Case(nn.Sequential(norm, nn.Linear(8, 3)), randn(3, 8), nodes={"Multiply": 1})


@lowering(aten.rms_norm.default)
def rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Affine, eps: float | None
) -> Value:
    """RMS norm over any trailing axes."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(b, _normalize(b, x, x.ndim - len(shape), eps, center=False), weight, None, shape)


@rms_norm.cases
def _rms_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.RMSNorm(5)), randn(2, 3, 4, 5))
    yield Case(nn.RMSNorm(8), randn(3, 8) / 1000)
    yield Case(nn.RMSNorm(8, 1e-6), **_batch_and_length())
    yield Case(nn.RMSNorm(8).half(), randn(3, 8).half() * 2000, traps=False)


@lowering(aten.native_group_norm.default)
def group_norm(b: Builder, x: Value, weight: Affine, bias: Affine, *args: Any) -> Any:
    """Group norm."""
    groups, eps = args[-2:]
    grouped = b.reshape(
        x, (x.shape[0], groups, b.fixed(x.shape[1], "width") // groups, *x.shape[2:])
    )
    normal = b.reshape(_normalize(b, grouped, 2, eps), x.shape)
    return _affine(b, normal, weight, bias, _by_channel(x)), None, None


@group_norm.cases
def _group_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.GroupNorm(2, 4)), randn(2, 4, 3, 5) + 10)
    yield Case(nn.GroupNorm(2, 4), **_batch_and_length())


@lowering(aten.instance_norm.default)
def instance_norm(b: Builder, x: Value, weight: Affine, bias: Affine, *args: Any) -> Value:
    """Instance norm."""
    mean, variance, use_input, _, eps, _ = args
    if not use_input:
        return _by_statistics(b, x, weight, bias, mean, variance, eps)
    b.require(mean is None, "it updates running statistics", Cause.ARGUMENT, "Call eval().")
    return _affine(b, _normalize(b, x, 2, eps), weight, bias, _by_channel(x))


@instance_norm.cases
def _instance_norm() -> Iterator[Case]:
    yield Case(_with_weights(nn.InstanceNorm2d(4, affine=True)), randn(2, 4, 3, 5) + 10)
    yield Case(nn.InstanceNorm2d(4), **_batch_and_length())


def _by_statistics(
    b: Builder, x: Value, weight: Affine, bias: Affine, mean: Value, variance: Value, eps: float
) -> Value:
    scale = b.rsqrt(variance + eps) * (weight or 1)
    return _affine(b, x, scale, (bias or 0) - mean * scale, _by_channel(x))


@lowering(aten._native_batch_norm_legit_no_training.default)
def batch_norm(b: Builder, x: Value, *args: Any) -> tuple[Value, None, None]:
    """Batch norm with fixed statistics. After a convolution or linear, it joins the weights."""
    weight, bias, mean, variance, _, eps = args
    return _by_statistics(b, x, weight, bias, mean, variance, eps), None, None


@batch_norm.cases
def _batch_norm() -> Iterator[Case]:
    norm, x = _with_weights(nn.BatchNorm2d(4)), randn(2, 4, 5, 5)
    yield Case(norm, x)
    yield Case(nn.Sequential(nn.Conv2d(4, 4, 3), norm), x, nodes={"Multiply": 0, "Add": 0})


@rewrite(aten.mul.Tensor, aten.div.Tensor, requires=["rms_norm"])
def spelled_rms_norm(graph: GraphEditor, node: Node) -> Node | None:
    """`x * rsqrt(mean(x ** 2, -1) + eps)` and its variants become one RMS norm."""
    divides = fx.op(node) is aten.div.Tensor
    for x, root in [node.args] if divides else [node.args, node.args[::-1]]:
        if _exponent(root) != (0.5 if divides else -0.5):
            continue
        total: Any = root.args[0]  # type: ignore[union-attr]
        if fx.op(total) is not aten.add.Tensor or total.kwargs:
            continue
        mean, eps = total.args
        if fx.op(mean) is not aten.mean.dim or not isinstance(eps, float):
            continue
        squares, dims, keepdim, dtype = fx.arguments(mean).values()
        if _exponent(squares) == 2 and squares.args[0] is x and keepdim and not dtype:
            *rows, width = fx.shape(squares)
            if dims in ([-1], [len(rows)]) and not fx.is_dynamic(width):
                return graph.call(aten.rms_norm.default, x, [width], None, eps)
    return None


def _exponent(node: Any) -> float | None:
    if fx.op(node) is aten.pow.Tensor_Scalar:
        return node.args[1]
    if fx.op(node) is aten.mul.Tensor and node.args[0] is node.args[1]:
        return 2
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(fx.base_name(node))


@spelled_rms_norm.cases
def _spelled_rms_norm() -> Iterator[Case]:
    x, nodes = randn(2, 3, 4, 5), {"ReciprocalSquareRoot": 1}
    yield Case(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5), x, nodes=nodes)
    yield Case(lambda x: x / ((x * x).mean(-1, True) + 1e-5).sqrt(), x, nodes=nodes, traps=False)
