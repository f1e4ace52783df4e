"""The one parser of quantize and dequantize nodes, also as plain arithmetic."""

import operator
from dataclasses import dataclass, replace

import torch
import torchao.quantization.quant_primitives  # noqa: F401  It defines ops.
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.graph import Facts

aten, decomposed, affine = torch.ops.aten, torch.ops.quantized_decomposed, torch.ops.torchao
_PER_TENSOR = (decomposed.dequantize_per_tensor.default, decomposed.dequantize_per_tensor.tensor)
DEQUANTIZE = (
    *_PER_TENSOR,
    *(decomposed.dequantize_per_channel.default, decomposed.dequantize_per_channel_group.default),
    *(decomposed.dequantize_per_token.default, affine.dequantize_affine.default),
)
_QUANTIZE = (
    *(decomposed.quantize_per_tensor.tensor, decomposed.quantize_per_token.default),
    affine.quantize_affine.default,
)
_CHOOSE = (
    *(decomposed.choose_qparams.tensor, decomposed.choose_qparams_symmetric.tensor),
    decomposed.choose_qparams_per_token.default,
    decomposed.choose_qparams_per_token_asymmetric.default,
    affine.choose_qparams_affine.default,
)
_BYTES = (torch.int8, torch.uint8)
_MOST_STEPS = 8


@dataclass(frozen=True)
class Stored:
    """A constant that stands for `(integers - zero_points) * scales`.

    Along each axis, the scales and zero points split the integers into blocks of equal length.
    """

    integers: torch.Tensor  # int8.
    scales: torch.Tensor  # float32.
    zero_points: torch.Tensor  # float32, in the shape of the scales.
    bits: int  # 4 or 8.
    source: Node  # The constant that it was read from.

    @property
    def group_size(self) -> int:
        return self.integers.shape[-1] // self.scales.shape[-1]

    def spread(self, blocks: torch.Tensor) -> torch.Tensor:
        """One entry for each code."""
        for dim, size in enumerate(self.integers.shape):
            blocks = blocks.repeat_interleave(size // blocks.shape[dim], dim)
        return blocks

    def dequantized(self) -> torch.Tensor:
        return (self.integers - self.spread(self.zero_points)) * self.spread(self.scales)

    def transposed(self) -> "Stored":
        turned = {name: getattr(self, name).t() for name in ("integers", "scales", "zero_points")}
        return replace(self, **turned)

    def at(self, index: int) -> "Stored":
        """One entry along the first axis."""
        block = index % len(self.integers) * len(self.scales) // len(self.integers)
        scales, zero_points = self.scales[block], self.zero_points[block]
        return replace(self, integers=self.integers[index], scales=scales, zero_points=zero_points)

    def per_channel(self) -> "Stored":
        """A matrix with blocks for each row, as long as they can be, and positive scales."""
        rows = self.integers.shape[0]
        pairs = torch.stack([self.scales, self.zero_points])
        pairs = pairs.repeat_interleave(rows // pairs.shape[1], 1)
        blocks = pairs.shape[2]
        for count in (n for n in range(1, blocks + 1) if blocks % n == 0):
            runs = pairs.unflatten(2, (count, -1))
            if count == blocks or (runs == runs[..., :1]).all():
                scales, zero_points = runs[..., 0]
                break
        return replace(self, scales=scales, zero_points=zero_points).with_positive_scales()

    def with_positive_scales(self) -> "Stored":
        negative, tiny = self.scales < 0, self.scales.abs() < torch.finfo(torch.float32).tiny
        if not (negative | tiny).any():
            return self
        # -1 - code fits wherever the code does, and -code does not.
        integers = torch.where(self.spread(negative), -1 - self.integers, self.integers)
        zero_points = torch.where(negative, -1 - self.zero_points, self.zero_points)
        return replace(
            self,
            integers=integers.masked_fill(self.spread(tiny), 0),
            scales=self.scales.abs().masked_fill(tiny, 1),
            zero_points=zero_points.masked_fill(tiny, 0),
        )


def stored(graph: Facts, node: object, steps: int = _MOST_STEPS) -> Stored | None:
    """What a floating-point node is, if it is computed from stored integers alone."""
    if not isinstance(node, Node) or not node.all_input_nodes or not steps:
        return None
    if fx.op(node) in DEQUANTIZE:
        return _dequantized(graph, node)
    source = node.all_input_nodes[0]
    if fx.op(node) in (aten._to_copy.default, aten.type_as.default):
        if not node.meta["val"].is_floating_point():
            return None
        return _integers(graph, source) or stored(graph, source, steps - 1)
    if fx.op(node) in (aten.t.default, aten.reshape.default):
        inner = stored(graph, source, steps - 1)
        if inner and fx.op(node) is aten.t.default:
            return inner.transposed()
        return inner and _reshaped(inner, fx.shape(node))
    if (pick := match.call(node, aten.select.int)) and pick["dim"] == 0:
        # All experts of a stack come by here.
        inner = graph.once(("stored", source), lambda: stored(graph, source, steps - 1))
        return inner.at(pick["index"]) if inner and isinstance(pick["index"], int) else None
    for operand, other in match.product(node):
        inner, factor = _operand(graph, node, operand, steps), _contents(graph, other)
        if inner and factor is not None:
            return _combined(inner, factor, torch.zeros(()))
    difference = match.call(node, aten.sub.Tensor)
    if difference and difference["alpha"] == 1:
        inner = _operand(graph, node, difference["self"], steps)
        offset = _contents(graph, difference["other"])
        if inner and offset is not None and (inner.scales == 1).all():
            return _combined(inner, torch.ones(()), offset)
    return None


def _operand(graph: Facts, node: Node, operand: object, steps: int) -> Stored | None:
    if (
        not isinstance(operand, Node)
        or not fx.dtype(operand)
        or fx.shape(operand) != fx.shape(node)
    ):
        return None
    if not node.meta["val"].is_floating_point():
        return None
    return _integers(graph, operand) or stored(graph, operand, steps - 1)


def _contents(graph: Facts, operand: object) -> torch.Tensor | None:
    data = torch.tensor(operand) if isinstance(operand, int | float) else graph.value(operand)
    return data.float() if data is not None and data.isfinite().all() else None


def _integers(graph: Facts, node: Node, span: range | None = None) -> Stored | None:
    """Stored bytes as signed integers. `span` holds the values that they are declared to take."""
    integers = graph.value(node)
    if (
        integers is None
        or integers.dtype not in _BYTES
        or not integers.numel()
        or not integers.dim()
    ):
        return None
    least, most = (int(end) for end in integers.aminmax())
    if span:
        least, most = min(least, span.start), max(most, span.stop - 1)
    bits, shift = 8, 128 * (integers.dtype == torch.uint8)
    if least >= -8 and most <= 7:
        bits, shift = 4, 0
    elif least >= 0 and most <= 15:
        bits, shift = 4, 8
    if shift or integers.dtype == torch.uint8:
        integers = (integers.short() - shift).to(torch.int8)
    ones = torch.ones([1] * integers.dim())
    return Stored(integers, ones, ones * -shift, bits, node)


def _dequantized(graph: Facts, node: Node) -> Stored | None:
    named, (source, scale, zero_point) = fx.arguments(node), _parameters(node)
    span = None
    if named["quant_min"] is not None and named["quant_max"] is not None:
        span = range(named["quant_min"], named["quant_max"] + 1)
    plain, scales = _integers(graph, source, span), _contents(graph, scale)
    zero_points = torch.zeros(()) if zero_point is None else _contents(graph, zero_point)
    if not plain or scales is None or zero_points is None:
        return None
    blocks = _blocks(node)
    zero_points = zero_points.reshape(blocks) if zero_points.numel() > 1 else zero_points.flatten()
    zero_points = (plain.zero_points + zero_points).expand(blocks)
    return replace(plain, scales=scales.reshape(blocks), zero_points=zero_points)


def _parameters(node: Node) -> tuple[Node, object, object]:
    """The input, scale and zero point of a quantize or dequantize."""
    named = fx.arguments(node)
    scale = named.get("scale", named.get("scales"))
    return node.all_input_nodes[0], scale, named.get("zero_point", named.get("zero_points"))


def _blocks(node: Node) -> list[int]:
    """How many scales a dequantize has along each axis."""
    named, shape = fx.arguments(node), fx.shape(node)
    if "block_size" in named:
        return [size // block for size, block in zip(shape, named["block_size"], strict=True)]
    if "axis" in named:
        return [size if dim == named["axis"] % len(shape) else 1 for dim, size in enumerate(shape)]
    if fx.op(node) in _PER_TENSOR:
        return [1] * len(shape)
    width = int(shape[-1])
    return [*shape[:-1], width // min(named.get("group_size", width), width)]


def _reshaped(weight: Stored, shape: tuple[int, ...]) -> Stored:
    if weight.scales.numel() == 1:
        ones = [1] * len(shape)
        scales, zero_points = weight.scales.reshape(ones), weight.zero_points.reshape(ones)
    else:
        scales = weight.spread(weight.scales).reshape(shape)
        zero_points = weight.spread(weight.zero_points).reshape(shape)
    integers = weight.integers.reshape(shape)
    return replace(weight, integers=integers, scales=scales, zero_points=zero_points)


def _combined(weight: Stored, factor: torch.Tensor, offset: torch.Tensor) -> Stored:
    scales, zero_points = weight.scales, weight.zero_points
    if any(n not in (1, size) for n, size in zip(scales.shape, weight.integers.shape, strict=True)):
        scales, zero_points = weight.spread(scales), weight.spread(zero_points)
    scales, zero_points = torch.broadcast_tensors(scales * factor, zero_points + offset)
    return replace(weight, scales=scales, zero_points=zero_points)


def before_rounding(dequantize: Node) -> Node | None:
    """The tensor that was quantized as the model runs, and dequantized at once."""
    if fx.op(dequantize) not in DEQUANTIZE:
        return None
    quantize, *parameters = _parameters(dequantize)
    source = dynamically_quantized(quantize)
    if not source or parameters != list(_parameters(quantize)[1:]):
        return None
    return source if fx.dtype(source) == fx.dtype(dequantize) else None


def dynamically_quantized(quantize: Node) -> Node | None:
    """The tensor that a node rounds to 8 bits by its own range, row by row or as a whole."""
    if fx.op(quantize) not in _QUANTIZE or fx.dtype(quantize) != torch.int8:
        return None
    source, scale, zero_point = _parameters(quantize)
    if fx.op(scale) is not operator.getitem or fx.op(zero_point) is not operator.getitem:
        return None
    assert isinstance(scale, Node) and isinstance(zero_point, Node)
    choose, named = scale.all_input_nodes[0], fx.arguments(quantize)
    row = [*(1 for _ in fx.shape(source)[:-1]), *fx.shape(source)[-1:]]
    matches = (
        fx.op(choose) in _CHOOSE
        and (scale.args, zero_point.args) == ((choose, 0), (choose, 1))
        and choose.args[0] is source
        and list(named.get("block_size", row)) == row
        and (named["quant_min"] or -128) <= -127
        and named["quant_max"] in (None, 127)
    )
    return source if matches else None


def scale_of(quantize: Node) -> object:
    return _parameters(quantize)[1]


def is_symmetric(quantize: Node) -> bool:
    """For a node that `dynamically_quantized` knows: whether its zero point is always 0."""
    choose = quantize.all_input_nodes[1].all_input_nodes[0]
    return fx.arguments(choose).get("mapping_type", "ASYMMETRIC").startswith("SYMMETRIC")
