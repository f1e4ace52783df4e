"""`quantize=`: puts each layer's rounded weight into the graph, as the plan says."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.layers import convolution_of, linear_of
from xnnconfigs.configs.quantization import activations, convolutions, embeddings, linears
from xnnconfigs.core.config import technique
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization import outliers, smoothing, static
from xnnconfigs.quantization.gptq import rounded_with_feedback
from xnnconfigs.quantization.plan import PLANNED, ROUNDED, Kind, Layer, Remedy, Rounding
from xnnconfigs.quantization.rounding import Rounded

aten = torch.ops.aten
outlier_channels = technique(
    outliers.remedy_for,
    "outlier_channels",
    """With `calibration`, a few huge input channels of a linear do not ruin its other channels.

    They are smoothed into the layer before, or get a small float matmul of their own.""",
)
gptq = technique(
    rounded_with_feedback,
    "gptq",
    """Rounds 4-bit weights with error feedback. Off by default, since it takes longer.

    It needs `calibration`. The file keeps its format, size and speed.""",
    default=False,
)


static_int8 = technique(
    static.plan_static,
    "static_int8",
    """With `calibration`, "int8" convolutions and the ops between them pass 8-bit values.

    A tensor that 8 bits would ruin stays float.""",
    requires=["fake_quantize", "static_convolution"],
)


@rewrite(phase="quantize", requires=["quantized_linear", "quantized_convolution"])
def quantize(graph: GraphEditor, node: Node) -> Node | None:
    """Applies the partitioner's `quantize` to linears, convolutions and embeddings.

    "int4" uses groups of 32. It gives 8 bits to a convolution, and to a layer whose width is no
    multiple of 32.
    """
    layer: Layer | None = node.meta.pop(PLANNED, None)
    rounding: Rounding = node.meta.pop(ROUNDED, Rounding())
    operands = node.all_input_nodes
    for index, grid in rounding.operands.items():
        node.replace_input_with(operands[index], activations.rounded(graph, operands[index], grid))
    if layer:
        result = _layer(graph, layer)
    elif rounding.result:
        result = graph.call(fx.op(node), *node.args, **node.kwargs)
    else:
        return node if rounding.operands else None
    return activations.rounded(graph, result, rounding.result) if rounding.result else result


def _layer(graph: GraphEditor, layer: Layer) -> Node:
    rounded = layer.weight.rounded
    if rounded is None:
        return _in_float16(graph, layer)
    if layer.kind is Kind.LINEAR:
        return _linear(graph, layer, rounded)
    if layer.kind is Kind.EMBEDDING:
        return _embedding(graph, layer, rounded)
    convolution = convolution_of(layer.node)
    assert convolution
    return convolutions.with_int8_filter(graph, convolution, rounded, layer.is_static)


def _in_float16(graph: GraphEditor, layer: Layer) -> Node:
    node, data = layer.node, value_of(graph, layer.source)
    if layer.kind is Kind.EMBEDDING:
        table = graph.constant(data.half(), like=layer.source)
        return graph.cast(graph.call(aten.embedding.default, table, node.args[1]), torch.float32)
    linear = linear_of(node)
    weight = linear.weight if linear else layer.source
    if linear:
        data = layer.weight.matrix if linear.has_outputs_first else layer.weight.matrix.t()
    wide = graph.cast(graph.constant(data.half(), like=layer.source), torch.float32)
    return graph.call(fx.op(node), *(wide if a is weight else a for a in node.args), **node.kwargs)


def _embedding(graph: GraphEditor, layer: Layer, rounded: Rounded) -> Node:
    indices, remedy = layer.node.all_input_nodes[1], layer.weight.remedy
    parts = [graph.constant(part, like=layer.source) for part in (rounded.values, rounded.scales)]
    rows = embeddings.lookup(graph, parts, indices)
    if remedy:  # The table is smoothed for the output layer that is tied to it.
        rows = graph.call(aten.mul.Tensor, rows, graph.constant(remedy.input_factors))
    return graph.cast(rows, fx.dtype(layer.node))


def _linear(graph: GraphEditor, layer: Layer, rounded: Rounded) -> Node:
    linear, weight, factors = linear_of(layer.node), layer.weight, layer.output_factors
    assert linear
    x, bias, scales, remedy = linear.x, linear.bias, rounded.scales, weight.remedy
    if factors is not None:  # They are powers of two, so nothing is rounded.
        scales = (scales * factors[:, None]).to(scales.dtype)
        bias = bias and _scaled(graph, bias, factors)
    if remedy:
        x = graph.once((x, remedy), lambda: _smoothed(graph, x, remedy, layer.smoothing_target))
    constants = graph.once(
        weight, lambda: [graph.constant(t, like=layer.source) for t in (rounded.values, scales)]
    )
    result = linears.quantized_matmul(graph, x, constants, bias, rounded.bits, quantize_input=True)
    if not remedy or not len(remedy.float_channels):
        return result
    columns = plain(weight.matrix.t()[remedy.float_channels]).t()
    if factors is not None:
        columns = (columns * factors[:, None]).to(columns.dtype)
    picked = graph.once((linear.x, "outliers"), lambda: _picked(graph, linear.x, remedy))
    extra = graph.call(aten.linear.default, picked, graph.constant(columns, like=layer.source))
    return graph.call(aten.add.Tensor, result, extra)


def _smoothed(graph: GraphEditor, x: Node, remedy: Remedy, target: Node | None) -> Node:
    if target is None:
        wide, factors = graph.cast(x, torch.float32), graph.constant(remedy.input_factors)
        return graph.cast(graph.call(aten.mul.Tensor, wide, factors), fx.dtype(x))
    for constant in smoothing.scaled_constants(graph, target):  # A linear has its own factors.
        target.replace_input_with(constant, _scaled(graph, constant, remedy.input_factors))
    return x


def _scaled(graph: GraphEditor, constant: Node, factors: torch.Tensor) -> Node:
    data = value_of(graph, constant)
    return graph.constant((data * factors).to(data.dtype), like=constant)


def _picked(graph: GraphEditor, x: Node, remedy: Remedy) -> Node:
    """XNNPACK has no gather, and one small matmul is faster than a slice for each channel."""
    one_hot = nn.functional.one_hot(remedy.float_channels, len(remedy.smoothing)).to(torch.int8)
    constants = [graph.constant(one_hot), graph.constant(torch.ones(len(one_hot), 1))]
    return linears.quantized_matmul(graph, x, constants, None, 8, quantize_input=False)


# Cases. Their weights and inputs lie on each format's grid, so nothing is rounded.


def _on_grid(most: int) -> tuple[nn.Linear, torch.Tensor]:
    layer = nn.Linear(64, 8)
    layer.weight.data = (randn(8, 64) * 2).round().clamp(-7, 7) / 64
    layer.weight.data[:, 2::32] = most / 64
    x = (randn(16, 64) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    return layer, x


@quantize.cases
def _quantize() -> Iterator[Case]:
    for name, most in (("int8", 127), ("int4", 7), ("float16", 7)):
        case = Case(*_on_grid(most), nodes={"FullyConnected": 1}, traps=False)
        yield replace(case, options={"quantize": name})


@outlier_channels.cases
def _outlier_channels() -> Iterator[Case]:
    layer, _ = _on_grid(127)
    x = (torch.arange(16.0)[:, None] + torch.arange(64)) % 2  # Smoothing treats these all alike.
    x[:, [7, 40]] *= 4096
    layer.weight.data[:, [7, 40]] /= 256
    options = {"quantize": "int8", "calibration": [x.clone()]}
    yield Case(layer, x, nodes={"FullyConnected": 3}, options=options, traps=False)


@gptq.cases
def _gptq() -> Iterator[Case]:
    layer, x = _on_grid(7)
    options = {"quantize": "int4", "calibration": [x], "disable": ["outlier_channels"]}
    yield Case(layer, x, nodes={"FullyConnected": 1}, options=options, traps=False)


@static_int8.cases
@activations.fake_quantize.cases
@convolutions.static_convolution.cases
def _static_int8() -> Iterator[Case]:
    dense, depthwise = (nn.Conv2d(2, 2, 1, groups=groups, bias=False) for groups in (1, 2))
    dense.weight.data = torch.eye(2).view(2, 2, 1, 1)
    block = nn.Sequential(dense, nn.ReLU(), depthwise)
    nn.init.ones_(depthwise.weight)
    x = (torch.arange(512.0) % 2).view(1, 2, 16, 16)
    options = {"quantize": "int8", "calibration": [x]}
    yield Case(block, x, nodes={"Convert": 2, "Clamp": 0}, options=options, traps=False)
