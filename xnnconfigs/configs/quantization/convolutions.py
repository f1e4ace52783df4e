"""Convolutions whose weights are quantized."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, match, rewrite
from xnnconfigs.analysis.layers import Convolution, convolution_of
from xnnconfigs.builder.filters import int8_filter
from xnnconfigs.configs.ops import conv
from xnnconfigs.quantization.rounding import Rounded, rounded_rows

aten = torch.ops.aten
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default


def _quantized_convolution(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rounded = rounded_rows(x.flatten(1)).view(x.shape)
    geometry = stride, padding, dilation, transposed, output_padding, groups
    return _like_convolution(rounded.to(x.dtype), values, scales, bias, *geometry)


def _like_convolution(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, *geometry: object
) -> Tensor:
    result = aten.convolution(x, (values * scales).to(x.dtype), bias, *geometry)
    return result.contiguous()


@composite(_quantized_convolution, like=_like_convolution, requires=["convolution"])
def quantized_convolution(
    b: Builder, x: Value, values: Value, scales: Value, bias: Value | None, *geometry: object
) -> Value:
    """Serializes a convolution with 8-bit weights, which quantizes each image as it runs.

    A 1 x 1 convolution quantizes each pixel, as a linear does each row.
    """
    return conv.convolution.body(b, x, int8_filter(b, values, scales), bias, *geometry)


def _static_convolution(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = stride, padding, dilation, transposed, output_padding, groups
    return _like_convolution(x, values, scales, bias, *geometry)


@composite(_static_convolution, requires=["convolution", "ConvolutionConfig"])
def static_convolution(b: Builder, *arguments: object) -> Value:
    """Serializes a convolution with 8-bit weights, between two `fake_quantize`."""
    return quantized_convolution.body(b, *arguments)


def with_int8_filter(
    graph: GraphEditor, found: Convolution, rounded: Rounded, is_static: bool
) -> Node:
    shape = found.by_output(torch.empty(fx.shape(found.weight), device="meta")).shape
    values = found.by_output(rounded.values.view(shape))
    scales = rounded.scales.view(-1, *[1] * (len(shape) - 1))
    if found.transposed:
        scales = found.by_output(scales.expand(-1, shape[1], *scales.shape[2:]))
    x, is_batched = found.x, len(fx.shape(found.x)) == len(shape)
    if not is_batched:
        x = graph.call(aten.unsqueeze.default, x, 0)
    if any(found.end_padding):
        ends = [amount for extra in reversed(found.end_padding) for amount in (0, extra)]
        x = graph.call(aten.constant_pad_nd.default, x, ends)
    constants = [graph.constant(tensor, like=found.weight) for tensor in (values, scales)]
    kernel = static_convolution if is_static else quantized_convolution
    result = graph.fuse(kernel, x, *constants, found.bias, *found.geometry)
    return result if is_batched else graph.call(aten.squeeze.dim, result, 0)


@rewrite(_BATCH_NORM, phase="fold")
def batch_norm_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Before a convolution is quantized, the batch norm after it joins its weights.

        batch_norm(conv(x, w, b))  ->  conv(x, w * gain, (b - mean) * gain + shift)

    In float, the serializer does the same.
    """
    source, gain, shift, mean, variance, _, eps = fx.arguments(node).values()
    found = convolution_of(source)
    if not found or len(source.users) > 1 or not graph.requested_quantization(source):
        return None
    operands = [found.weight, found.bias, gain, shift, mean, variance]
    values = [graph.value(operand) for operand in operands]
    if any(operand and value is None for operand, value in zip(operands, values, strict=True)):
        return None
    if len(fx.shape(source)) != len(fx.shape(found.weight)) or len(found.weight.users) > 1:
        return None
    if any(user.users and user.args[1] != 0 for user in node.users):
        return None
    weight, bias, gain, shift, mean, variance = (
        torch.tensor(absent) if value is None else value.float()
        for value, absent in zip(values, (math.nan, 0.0, 1.0, 0.0, 0.0, 1.0), strict=True)
    )
    gain = gain * (variance + eps).rsqrt()
    weight = found.by_output(found.by_output(weight) * gain.view(-1, *[1] * (weight.dim() - 1)))
    named = match.call(source, fx.op(source)) or {}
    for name, data in (("weight", weight), ("bias", (bias - mean) * gain + shift)):
        named[name] = graph.constant(data.to(fx.tensors(source)[0].dtype), like=found.weight)
    folded = graph.call(fx.op(source), *named.values())
    folded.meta["nn_module_stack"] = source.meta.get("nn_module_stack")
    for user in [user for user in node.users if user.args[1] == 0]:
        graph.replace(user, folded)
    return node


# Cases. Their weights and inputs lie on the 8-bit grid, so nothing is rounded.


def _on_grid(layer: nn.Module, *shape: int) -> Case:
    weight = layer.get_parameter("weight").data
    weight.copy_(torch.randint(-20, 21, weight.shape) / 1024)
    ends = (
        weight if isinstance(layer, nn.Conv2d | nn.Conv1d | nn.Conv3d) else weight.transpose(0, 1)
    )
    ends[:, 0] = 127 / 1024
    x = (randn(shape) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    return Case(layer, x, options={"quantize": "int8"}, traps=False)


@quantized_convolution.cases
def _quantized_convolution_cases() -> Iterator[Case]:
    yield _on_grid(nn.Conv2d(32, 32, 3, 2, 1, groups=2), 2, 32, 7, 6)
    yield _on_grid(nn.Conv2d(64, 64, 1), 2, 64, 3, 5)
    yield _on_grid(nn.Conv1d(32, 32, 4, padding="same"), 2, 32, 9)
    yield _on_grid(nn.Conv3d(16, 16, 3, padding=(0, 1, 1)), 1, 16, 4, 5, 5)
    yield _on_grid(nn.ConvTranspose2d(32, 16, 3, 2, 1), 2, 32, 4, 5)


@batch_norm_folding.cases
def _batch_norm_folding() -> Iterator[Case]:
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.weight, norm.bias, norm.get_buffer("running_mean")):
        nn.init.normal_(tensor)
    block = nn.Sequential(nn.ConvTranspose2d(6, 4, 3, groups=2), norm)
    yield Case(block, randn(2, 6, 4, 5), options={"quantize": "int8"}, traps=False)
