"""Convolutions whose weights are quantized."""

from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Refusal, Value, composite, fx, rewrite
from xnnconfigs.analysis.batch_norms import BATCH_NORM, folded_norm
from xnnconfigs.analysis.layers import Convolution, convolution_of
from xnnconfigs.builder.filters import int8_filter
from xnnconfigs.configs.ops import conv
from xnnconfigs.core import marks
from xnnconfigs.quantization.rounding import Rounded, rounded_rows

aten = torch.ops.aten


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
    return aten.convolution(x, (values * scales).to(x.dtype), bias, *geometry).contiguous()


@wraps(_static_convolution, assigned=())  # The two ops have one signature.
def _quantized_convolution(x: Tensor, *rest: Any) -> Tensor:
    return _static_convolution(rounded_rows(x.flatten(1)).view(x.shape).to(x.dtype), *rest)


@composite(_quantized_convolution, like=_static_convolution, requires=["convolution"])
def quantized_convolution(
    b: Builder, x: Value, values: Value, scales: Value, bias: Value | None, *geometry: object
) -> Value:
    """Serializes a convolution with 8-bit weights, which quantizes each image as it runs.

    A 1 x 1 convolution quantizes each pixel, as a linear does each row.
    """
    return conv.convolution.body(b, x, int8_filter(b, values, scales), bias, *geometry)


@composite(_static_convolution, requires=["convolution", "ConvolutionConfig"])
def static_convolution(b: Builder, *arguments: object) -> Value:
    """Serializes a convolution with 8-bit weights, between two `fake_quantize`."""
    return quantized_convolution.body(b, *arguments)


def with_int8_filter(
    graph: GraphEditor, found: Convolution, rounded: Rounded, is_static: bool
) -> Node:
    values = found.from_rows(rounded.values)
    scales = rounded.scales.view(-1, *[1] * (values.dim() - 1))
    if found.transposed:
        scales = found.by_output(scales.expand(-1, len(values) // found.groups, *scales.shape[2:]))
    x, is_batched = found.x, len(fx.shape(found.x)) == values.dim()
    if not is_batched:
        x = graph.call(aten.unsqueeze.default, x, 0)
    if any(found.extra_pad):
        x = graph.call(aten.constant_pad_nd.default, x, found.extra_pad)
    constants = [graph.constant(tensor, like=found.weight) for tensor in (values, scales)]
    kernel = static_convolution if is_static else quantized_convolution
    result = graph.fuse(kernel, x, *constants, found.bias, *found.geometry)
    return result if is_batched else graph.call(aten.squeeze.dim, result, 0)


def with_weights(graph: GraphEditor, node: Node, x: Node, weight: Tensor, bias: Tensor) -> Node:
    """The same convolution on other operands."""
    _, old, _, *geometry = fx.arguments(node).values()
    constants = (graph.constant(data.to(fx.dtype(node)), like=old) for data in (weight, bias))
    return graph.call(fx.op(node), x, *constants, *geometry)


@rewrite(BATCH_NORM, phase="fold")
def batch_norm_folding(graph: GraphEditor, node: Node) -> list[Node] | Refusal | None:
    """Folds a batch norm into the convolution before it, if that is quantized or in float16.

        batch_norm(conv(x, w, b))  ->  conv(x, w * gain, (b - mean) * gain + shift)

    In float32, this happens when the delegate is serialized.
    """
    source = fx.arguments(node)["input"]
    found = convolution_of(source)
    if not found or not (fx.dtype(source) == torch.float16 or graph.is_lossy):
        return None
    if marks.EXTERNAL_FILE.of(found.weight) not in (None, marks.OUR_FILE) and not graph.is_lossy:
        return Refusal("not folded into its convolution: other programs may share its .ptd")
    weights = folded_norm(graph, node)
    if isinstance(weights, Refusal):
        return weights
    folded = with_weights(graph, source, found.x, weights.weight, weights.bias)
    folded.meta["nn_module_stack"] = source.meta.get("nn_module_stack")
    return [folded]


# Cases. Their weights and inputs lie on the 8-bit grid, so nothing is rounded.


def _on_grid(layer: nn.Module, *shape: int) -> Case:
    weight = layer.get_parameter("weight").data
    weight.copy_(torch.randint(-20, 21, weight.shape) / 1024)
    weight.select(0 if isinstance(layer, nn.ConvTranspose2d) else 1, 0).fill_(127 / 1024)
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
