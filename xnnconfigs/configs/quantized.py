"""A linear whose weight is quantized ahead of time, and its input as it runs."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn, randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, rewrite

aten = torch.ops.aten
_BITS = {(-8, 7): 4, (-7, 7): 4, (-128, 127): 8, (-127, 127): 8}


def _quantized_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    bits: int,
) -> torch.Tensor:
    from torchao.quantization.utils import per_token_dynamic_quant

    scaled = (weight.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)
    return nn.functional.linear(per_token_dynamic_quant(x), scaled.to(x.dtype), bias)


def _like_linear(x: torch.Tensor, weight: torch.Tensor, *rest: object) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@composite(_quantized_linear, like=_like_linear, keeps_half=True)
def quantized_product(
    b: Builder, x: Value, weight: Value, scales: Value, bias: Value | None, bits: int
) -> Value:
    """Serializes what `quantized_linear` makes. Linears with one input quantize it once."""
    return b.quantized_linear(x, weight, scales, bias, bits)


@rewrite(aten.linear.default, requires=["quantized_product", "LinearConfig"])
def quantized_linear(graph: GraphEditor, node: Node) -> Node | None:
    """A dynamically quantized linear, as from torchao's 8da4w, and its six helpers become one node.

    Weights have 8 or 4 bits by row, or 4 bits in groups of a multiple of 32.
    """
    rows, weight, bias = fx.arguments(node).values()
    x, bits = _unquantized(rows), _weight_bits(weight)
    if not x or not bits or any(graph.value(n) is None for n in weight.all_input_nodes):
        return None
    stored, scales, zero_points = _operands(weight)
    offsets = graph.value(zero_points)
    if offsets is not None and offsets.any():
        # XNNPACK's weights are symmetric, and stock drops these offsets without a word.
        plain = fx.op(weight)(*map_arg(weight.args, graph.value), **weight.kwargs)
        return graph.call(aten.linear.default, x, graph.constant(plain, like=weight), bias)
    if len(fx.shape(scales)) != 2:
        scales = graph.call(aten.reshape.default, scales, [fx.shape(weight)[0], -1])
    return graph.fuse(quantized_product, x, stored, scales, bias, bits)


def _operands(node: Node) -> tuple[Any, Any, Any]:
    named = fx.arguments(node)
    return (
        node.args[0],
        named.get("scale", named.get("scales")),
        named.get("zero_point", named.get("zero_points")),
    )


def _unquantized(dequantize: Node) -> Node | None:
    """The tensor before choose_qparams, quantize and dequantize, by row or as a whole."""
    if not fx.base_name(dequantize).startswith("dequantize_"):
        return None
    quantize, scale, zero_point = _operands(dequantize)
    if not fx.base_name(quantize).startswith("quantize_") or fx.dtype(quantize) != torch.int8:
        return None
    source, *parameters = _operands(quantize)
    if parameters != [scale, zero_point] or {fx.op(p) for p in parameters} != {operator.getitem}:
        return None
    choose, named = scale.args[0], fx.arguments(quantize)
    row = [*(1 for _ in fx.shape(source)[:-1]), fx.shape(source)[-1]]
    matches = (
        fx.base_name(choose).startswith("choose_qparams")
        and choose.args[0] is source
        and fx.dtype(source) == fx.dtype(dequantize)
        and list(named.get("block_size", row)) == row
        and (named["quant_max"] or 127) == 127
    )
    return source if matches else None


def _weight_bits(dequantize: Node) -> int | None:
    """None unless XNNPACK has a kernel for this weight."""
    kind = fx.base_name(dequantize)
    if not kind.startswith("dequantize_") or len(fx.shape(dequantize)) != 2:
        return None
    named, columns = fx.arguments(dequantize), fx.shape(dequantize)[1]
    if kind == "dequantize_affine" and named["block_size"][0] == 1:
        group = named["block_size"][1]
    elif kind == "dequantize_per_channel_group":
        group = named["group_size"]
    elif kind == "dequantize_per_channel" and named["axis"] == 0:
        group = columns
    else:
        return None
    bits = _BITS.get((named["quant_min"] or -128, named["quant_max"] or 127))
    if not bits or fx.dtype(dequantize.all_input_nodes[0]) != torch.int8:
        return None
    if group == columns:
        return bits if columns % 2 == 0 else 8
    return 4 if bits == 4 and group % 32 == 0 and columns % group == 0 else None


# Cases.


class _Exact(nn.Module):
    """Two linears on one input, with scales that are powers of two, so nothing is rounded."""

    def __init__(self, bits: int, group: int) -> None:
        from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(64, 8) for _ in range(2))
        for weight in (p.data for p in self.parameters() if p.dim() == 2):
            weight.copy_(torch.randint(-7, 8, (8, 64)) / 64)
            weight[:, ::32] = (2 ** (bits - 1) - 0.5) / 64
        dtype = getattr(torch, f"int{bits}")
        quantize_(self, Int8DynamicActivationIntxWeightConfig(dtype, PerGroup(group)))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [linear(x) for linear in self.linears]


def _rows() -> torch.Tensor:
    return (
        torch.cat([torch.tensor([-128.0, 127]).expand(3, 2), (randn(3, 62) * 20).round()], 1) / 32
    )


@quantized_linear.cases
def _groups() -> Iterator[Case]:
    yield Case(_Exact(4, 32), _rows(), nodes={"Convert": 1, "FullyConnected": 2}, traps=False)


@quantized_product.cases
def _whole_rows() -> Iterator[Case]:
    yield Case(_Exact(4, 64), _rows(), traps=False)
    yield Case(_Exact(8, 64), _rows(), traps=False)
