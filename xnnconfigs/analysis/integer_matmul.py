"""Reads the matmul of integers that Int8DynamicActivationInt8WeightConfig leaves in a graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis import quantized
from xnnconfigs.analysis.axes import before_reshapes
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.graph import Facts

aten = torch.ops.aten
_SHIFT = 128


@dataclass(frozen=True)
class IntegerMatmul:
    """`_int_mm(quantize(x), weight.T) * scale of x`."""

    x: Node
    weight: quantized.Stored


def integer_matmul_of(graph: Facts, node: Node) -> IntegerMatmul | None:
    for cast, scales in match.product(node):
        is_cast = fx.op(cast) is aten._to_copy.default and isinstance(scales, Node)
        named = _signed_operands(graph, cast.args[0]) if is_cast else None
        if not named or fx.shape(scales) != (fx.shape(node)[0], 1):
            continue
        quantize, integers = before_reshapes(named["self"]), graph.value(named["mat2"])
        x = quantized.dynamically_quantized(quantize)
        if not x or integers is None or before_reshapes(scales) is not quantized.scale_of(quantize):
            continue
        if not quantized.is_symmetric(quantize) or fx.shape(x)[-1] != len(integers):
            continue
        ones = torch.ones(integers.shape[1], 1)
        return IntegerMatmul(x, quantized.Stored(integers.t(), ones, ones * 0, 8, named["mat2"]))
    return None


def _signed_operands(graph: Facts, node: Node) -> dict[str, Any] | None:
    """The operands of `_int_mm`. On a host with VNNI, torchao shifts the left one to uint8."""
    difference = match.call(node, aten.sub.Tensor)
    if not difference or difference["alpha"] != 1:
        return match.call(node, aten._int_mm.default)
    named = match.call(difference["self"], aten._int_mm.default)
    unsigned = match.call(named["self"], aten._to_copy.default) if named else None
    if not named or not unsigned or unsigned["dtype"] != torch.uint8:
        return None
    integers, excess = graph.value(named["mat2"]), contents(graph, difference["other"])
    if (
        integers is None
        or excess is None
        or not excess.long().equal(integers.sum(0, True) * _SHIFT)
    ):
        return None
    for widened, shift in match.sum(unsigned["self"]):
        cast = match.call(widened, aten._to_copy.default)
        if cast and shift == _SHIFT and fx.dtype(cast["self"]) == torch.int8:
            return {**named, "self": cast["self"]}
    return None
