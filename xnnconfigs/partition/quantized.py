"""Recognizes a linear whose weight is quantized ahead of time, and its input as it runs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx

_BITS = {(-8, 7): 4, (-7, 7): 4, (-128, 127): 8, (-127, 127): 8}


@dataclass(frozen=True)
class DynamicLinear:
    source: Node  # The input before it is quantized.
    weight: Node
    scales: Node
    zero_points: Node | None
    bits: int
    group_size: int | None
    nodes: list[Node]  # The quantization ops that the linear replaces.


def dynamic_linear(node: Node, is_constant: Callable[[Node], bool]) -> DynamicLinear | None:
    if fx.op(node) is not torch.ops.aten.linear.default:
        return None
    rows, weight = node.args[:2]
    assert isinstance(rows, Node) and isinstance(weight, Node)
    chain, form = _input_chain(rows), _weight_form(weight)
    if not chain or not form or not all(map(is_constant, weight.all_input_nodes)):
        return None
    nodes = [*chain, weight]
    if any(user is not node and user not in nodes for n in nodes for user in n.users):
        return None
    stored, scales, zero_points = _operands(weight)
    return DynamicLinear(chain[0].all_input_nodes[0], stored, scales, zero_points, *form, nodes)


def _operands(node: Node) -> tuple[Any, Any, Any]:
    named = fx.arguments(node)
    return (
        node.args[0],
        named.get("scale", named.get("scales")),
        named.get("zero_point", named.get("zero_points")),
    )


def _input_chain(dequantize: Node) -> list[Node] | None:
    """choose_qparams, its two results, quantize and dequantize, by row or by tensor."""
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
    return [choose, scale, zero_point, quantize, dequantize] if matches else None


def _weight_form(dequantize: Node) -> tuple[int, int | None] | None:
    """The bits and the group size, if XNNPACK has a kernel for them."""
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
        return (bits if columns % 2 == 0 else 8), None
    return (4, group) if bits == 4 and group % 32 == 0 and columns % group == 0 else None
