"""Activations with a fixed 8-bit range: ours, and those of XNNPACKQuantizer or QAT."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, match, rewrite
from xnnconfigs.analysis import quantized
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.analysis.layers import CONVOLUTIONS, LINEARS, convolution_of, linear_of
from xnnconfigs.builder.filters import int8_filter
from xnnconfigs.configs.quantized import convolutions
from xnnconfigs.core.qparams import HIGHEST, LOWEST, QParams
from xnnconfigs.quantization.rounding import Rounded

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
_DEQUANTIZE = decomposed.dequantize_per_tensor.default
_MOST_FOLDED = 4096


def _fake_quantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    return QParams(scale, zero_point).rounded(x)


@composite(_fake_quantize)
def fake_quantize(b: Builder, x: Value, scale: float, zero_point: int) -> Value:
    """Serializes an activation's rounding to int8. The ops between two of them run in 8 bits."""
    return b.fake_quantize(x, scale, zero_point)


def rounded(graph: GraphEditor, x: Node, grid: QParams) -> Node:
    return graph.fuse(fake_quantize, x, grid.scale, grid.zero_point)


def _static_linear(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(x, values * scales, bias)


@composite(_static_linear, requires=["LinearConfig"])
def static_linear(b: Builder, x: Value, values: Value, scales: Value, bias: Value | None) -> Value:
    """Serializes a linear with 8-bit weights, between two `fake_quantize`."""
    return b.linear(x, int8_filter(b, values, scales), bias)


@rewrite(
    *(_DEQUANTIZE, *CONVOLUTIONS, *LINEARS),
    requires=["fake_quantize", "static_convolution", "static_linear"],
    phase="fold",
)
def static_quantization(graph: GraphEditor, node: Node) -> Node | None:
    """Gives a model from XNNPACKQuantizer or QAT our layouts and lookup tables, with its own
    scales.

    dequantize(quantize(x))          ->  fake_quantize(x)
    conv(that, dequantize(weight))   ->  static_convolution(that, weight)
    """
    if fx.op(node) is _DEQUANTIZE:
        return _activation(graph, node) or _small_constant(graph, node)
    convolution, linear = convolution_of(node), linear_of(node)
    layer = convolution or linear
    weight = quantized.stored(graph, layer.weight) if layer else None
    is_static = layer and fx.op(layer.x) is fake_quantize.op
    if not layer or not is_static or not weight or weight.zero_points.any():
        return None
    if bias := quantized.stored(graph, layer.bias):
        layer = replace(layer, bias=graph.constant(bias.dequantized(), like=layer.bias))
    values, scales = weight.integers, weight.spread(weight.scales)
    if convolution:
        values, scales = convolution.by_output(values), convolution.by_output(scales)
    elif linear and not linear.has_outputs_first:
        values, scales = values.t(), scales.t()
    values, scales = values.flatten(1), scales.flatten(1)
    if (scales != scales[:, :1]).any() or (scales <= 0).any():
        return None
    if convolution:
        found = replace(convolution, bias=layer.bias)
        return convolutions.with_int8_filter(graph, found, Rounded(values, scales[:, :1], 8), True)
    constants = [graph.constant(part, like=weight.source) for part in (values, scales[:, :1])]
    return graph.fuse(static_linear, layer.x, *constants, layer.bias)


def _activation(graph: GraphEditor, node: Node) -> Node | None:
    named = fx.arguments(node)
    quantize = match.call(named["input"], decomposed.quantize_per_tensor.default)
    if not quantize or fx.dtype(node) != torch.float32 or named["input"].args[1:] != node.args[1:]:
        return None
    if (named["quant_min"], named["quant_max"], named["dtype"]) != (LOWEST, HIGHEST, torch.int8):
        return None
    x, grid = quantize["input"], QParams(named["scale"], named["zero_point"])
    if fx.dtype(x) != torch.float32:
        return None
    # The pairs at a program's ends stay, since ExecuTorch's passes for int8 inputs look for them.
    if x.op == "placeholder" and graph.value(x) is None:
        x = graph.call(_DEQUANTIZE, *node.args)
    result = rounded(graph, x, grid)
    if is_result(node):
        result = graph.call(decomposed.quantize_per_tensor.default, result, *node.args[1:])
        return graph.call(_DEQUANTIZE, result, *node.args[1:])
    return result


def _small_constant(graph: GraphEditor, node: Node) -> Node | None:
    """Such as a number that scales a branch, or an int32 bias."""
    named = fx.arguments(node)
    values = graph.value(named["input"])
    is_weight = any(fx.op(user) in (*CONVOLUTIONS, *LINEARS) for user in node.users)
    if values is None or values.numel() > _MOST_FOLDED or (is_weight and values.dim() > 1):
        return None
    numbers = (values.float() - named["zero_point"]) * named["scale"]
    return graph.constant(numbers.to(fx.tensors(node)[0].dtype), like=node)


# Cases.


@static_quantization.cases
@static_linear.cases
def _static_quantization() -> Iterator[Case]:
    def on_grid(x: Tensor, scale: float) -> Tensor:
        settings = scale, 0, LOWEST, HIGHEST, torch.int8
        return _DEQUANTIZE(decomposed.quantize_per_tensor(x, *settings), *settings)

    values = torch.randint(-2, 3, (5, 4), dtype=torch.int8)

    def layer(x: Tensor) -> Tensor:
        weight = _DEQUANTIZE(values, 0.5, 0, -127, 127, torch.int8)
        return on_grid(nn.functional.linear(on_grid(x * 2, 0.5), weight), 0.25) + 1

    yield Case(layer, randn(3, 4), nodes={"Convert": 2, "FullyConnected": 1}, traps=False)
