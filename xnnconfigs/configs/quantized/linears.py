"""Linear layers whose weights are quantized."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn, randn
from torch.fx import Node

from xnnconfigs import Builder, Case, Cause, GraphEditor, Refusal, Value, composite, fx, rewrite
from xnnconfigs.analysis import quantized
from xnnconfigs.analysis.integer_matmul import integer_matmul_of
from xnnconfigs.analysis.layers import LINEARS, linear_of
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.formats import GROUP_STEP

aten = torch.ops.aten


def _weight_only_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, bits: int
) -> Tensor:
    result = rounding.quantized_matmul(x, weight, scales)
    return (result if bias is None else result + bias).to(x.dtype)


def _quantized_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, bits: int
) -> Tensor:
    return _weight_only_linear(rounding.rounded_rows(x), weight, scales, bias, bits).to(x.dtype)


def _like_linear(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@composite(_quantized_linear, like=_like_linear)
def quantized_product(
    b: Builder, x: Value, weight: Value, scales: Value, bias: Value | None, bits: int
) -> Value:
    """Serializes a linear that quantizes each row of its input to 8 bits.

    It runs in float32 also for a 16-bit model, since only then does XNNPACK choose KleidiAI.
    """
    return b.quantized_linear(x, weight, scales, bias, bits)


@composite(_weight_only_linear, like=_like_linear)
def weight_only_product(
    b: Builder, x: Value, weight: Value, scales: Value, bias: Value | None, bits: int
) -> Value:
    """Serializes a linear with float inputs, and 8-bit or 4-bit weights per channel."""
    return b.quantized_linear(x, weight, scales, bias, bits, quantize_input=False)


ANY_LINEAR = (aten.linear.default, quantized_product.op, weight_only_product.op)


@rewrite(*LINEARS, aten.mul.Tensor, requires=["quantized_product", "LinearConfig"], phase="fold")
def quantized_linear(graph: GraphEditor, node: Node) -> Node | None:
    """A linear with a quantized weight becomes one node, from torchao's ops or decomposed.

        linear(dequantize(quantize(x)), dequantize(w, scales))  ->  quantized_product(x, w, scales)

    Weights have 8 or 4 bits per channel, with or without zero points. If the input is quantized as
    the model runs, they may also have 4 bits in groups of a multiple of 32.
    """
    if found := integer_matmul_of(graph, node):
        flat = graph.call(aten.reshape.default, found.x, [-1, found.weight.integers.shape[1]])
        result = stored_matmul(graph, flat, found.weight, None, quantize_input=True)
        return graph.cast(result, fx.dtype(node))
    linear = linear_of(node)
    weight = quantized.stored(graph, linear.weight) if linear else None
    if not linear or not weight or any(map(_is_static, node.all_input_nodes)):
        return None
    weight = (weight if linear.has_outputs_first else weight.transposed()).per_channel()
    if rows := quantized.before_rounding(linear.x):
        return stored_matmul(graph, rows, weight, linear.bias, quantize_input=True)
    constant = quantized.stored(graph, linear.x)
    if not constant:
        return stored_matmul(graph, linear.x, weight, linear.bias, quantize_input=False)
    # Its scales may be any, so the kernel must not round it again.
    values, dtype = constant.dequantized(), node.meta["val"].dtype
    if not _broken_rule(weight, quantize_input=False):
        rows = graph.constant(values.to(dtype), like=linear.x)
        return stored_matmul(graph, rows, weight, linear.bias, quantize_input=False)
    result = graph.constant((values @ weight.dequantized().t()).to(dtype), like=linear.x)
    return graph.call(aten.add.Tensor, result, linear.bias or 0)


def _is_static(operand: Node) -> bool:
    """Whether it is an activation with a fixed scale. Stock's configs have kernels for those."""
    fixed = fx.op(operand) is torch.ops.quantized_decomposed.dequantize_per_tensor.default
    return fixed and operand.all_input_nodes[0].op != "placeholder"


def stored_matmul(
    graph: GraphEditor, x: Node, weight: quantized.Stored, bias: Node | None, quantize_input: bool
) -> Node:
    """`x @ weight.T + bias`, for a weight that `per_channel` gave."""
    if refusal := _broken_rule(weight, quantize_input):
        raise refusal
    values = weight.integers
    if weight.bits == 4 and values.shape[1] % 2 == 0:
        values = rounding.packed(values)
    stored = constants(graph, weight, values, weight.scales)
    result = quantized_matmul(graph, x, stored, bias, weight.bits, quantize_input)
    if not weight.zero_points.any():
        return result
    return graph.call(aten.sub.Tensor, result, _offsets(graph, x, weight))


def quantized_matmul(
    graph: GraphEditor,
    x: Node,
    weight: Sequence[Node],
    bias: Node | None,
    bits: int,
    quantize_input: bool,
) -> Node:
    """`weight` is the constants that hold a symmetric weight's values and scales."""
    kernel = quantized_product if quantize_input else weight_only_product
    if not bias or (graph.value(bias) is not None and fx.shape(bias) == fx.shape(weight[0])[:1]):
        return graph.fuse(kernel, x, *weight, bias, bits)
    return graph.call(aten.add.Tensor, graph.fuse(kernel, x, *weight, None, bits), bias)


def constants(graph: GraphEditor, weight: quantized.Stored, *tensors: Tensor) -> list[Node]:
    return [graph.constant(tensor, like=weight.source) for tensor in tensors]


def _broken_rule(weight: quantized.Stored, quantize_input: bool) -> Refusal | None:
    group = weight.group_size
    if group == weight.integers.shape[1]:
        return None
    has = f"its weight has {weight.bits} bits in groups of {group}"
    per_channel = f"or int{weight.bits} per channel (PerAxis(0))"
    grouped = f"Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup({GROUP_STEP}))"
    nearest = f"Use {grouped}, {per_channel}."
    if not quantize_input:
        rule = "XNNPACK takes groups only if the input is quantized too"
    elif weight.bits != 4:
        rule = "XNNPACK's groups have 4 bits"
    elif group % GROUP_STEP:
        rule = f"XNNPACK's groups hold a multiple of {GROUP_STEP} weights"
    else:
        return None
    if weight.integers.shape[1] % GROUP_STEP:
        nearest = f"Quantize it to int{weight.bits} per channel (PerAxis(0))."
    return Refusal(f"{has}, and {rule}", Cause.QUANTIZATION, nearest)


def _offsets(graph: GraphEditor, x: Node, weight: quantized.Stored) -> Node:
    """XNNPACK's weights are symmetric. Zero points act on the sum of each group of inputs."""
    groups, scales = weight.scales.shape[1], weight.scales
    if groups > 1:
        scales = scales.bfloat16().float()  # As XNNPACK stores them.
    members = torch.eye(groups).repeat_interleave(weight.group_size, 1)
    summing = graph.once(members.shape, partial(graph.constant, members.to(torch.int8)))
    ones = graph.once(("ones", groups), partial(graph.constant, torch.ones(groups, 1)))
    sums = graph.fuse(weight_only_product, x, summing, ones, None, 4)
    (amounts,) = constants(graph, weight, (weight.zero_points * scales).to(x.meta["val"].dtype))
    return graph.call(aten.linear.default, sums, amounts)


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
    ends = torch.tensor([-128.0, 127]).expand(3, 2)
    return torch.cat([ends, (randn(3, 62) * 20).round()], 1) / 32


@quantized_linear.cases
def _groups() -> Iterator[Case]:
    yield Case(_Exact(4, 32), _rows(), nodes={"Convert": 1, "FullyConnected": 2}, traps=False)


@quantized_product.cases
def _whole_rows() -> Iterator[Case]:
    yield Case(_Exact(4, 64), _rows(), traps=False)
    yield Case(_Exact(8, 64), _rows(), traps=False)


@weight_only_product.cases
def _weight_only() -> Iterator[Case]:
    scales, zero_points = randn(8, 1) / 50, torch.randint(-3, 4, (8, 1))

    def layer(integers: Tensor, x: Tensor) -> Tensor:
        return x @ ((integers.to(x.dtype) - zero_points) * scales.to(x.dtype)).t()

    for most in (8, 128):
        integers = torch.randint(-most, most, (8, 4096), dtype=torch.int8)
        yield Case(partial(layer, integers), randn(3, 4096) / 64, traps=False)
