"""`quantize=`: turns float weights into the forms that lower, with no calibration."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis import quantized
from xnnconfigs.configs.quantization import embeddings, linears
from xnnconfigs.core.dtypes import FLOATS

aten = torch.ops.aten


@rewrite(*linears.PRODUCTS, aten.embedding.default, requires=["quantized_linear"])
def quantize(graph: GraphEditor, node: Node) -> Node | None:
    """Applies the partitioner's `quantize` to linears and embedding tables.

    "int4" uses groups of 32, and int8 for a layer whose width is no multiple of that.
    """
    form = graph.requested_quantization(node)
    if not form:
        return None
    if fx.op(node) is aten.embedding.default:
        return _table(graph, node, form)
    linear = linears.linear_of(node)
    if not linear or not _is_float_constant(graph, linear.weight):
        return None
    if form == "float16":
        half = _halved(graph, linear.weight)
        if not half:
            return None
        wide = graph.call(aten._to_copy.default, half, dtype=torch.float32)
        return graph.call(fx.op(node), *(wide if a is linear.weight else a for a in node.args))
    weight = _quantized(graph, linear.weight, form, linear.has_outputs_first)
    return linears.product(graph, linear.x, weight, linear.bias, quantize_input=True)


def _table(graph: GraphEditor, node: Node, form: str) -> Node | None:
    table, indices, *_ = fx.arguments(node).values()
    if not _is_float_constant(graph, table):
        return None
    if form != "float16":
        weight = _quantized(graph, table, form, has_outputs_first=True)
        return embeddings.lookup(graph, weight, indices, node.meta["val"].dtype)
    half = _halved(graph, table)
    if not half:
        return None
    rows = graph.call(aten.embedding.default, half, indices)
    return graph.call(aten._to_copy.default, rows, dtype=torch.float32)


def _is_float_constant(graph: GraphEditor, node: Node) -> bool:
    data = graph.value(node)
    return data is not None and data.dtype in FLOATS and data.numel() > 0


def _halved(graph: GraphEditor, weight: Node) -> Node | None:
    """None if it has 16 bits already."""
    data = graph.value(weight)
    if data is None or data.dtype != torch.float32:
        return None
    if not data.half().isfinite().all():
        raise Refusal("its weight does not fit in float16")
    return graph.constant(data.half(), like=weight)


def _quantized(
    graph: GraphEditor, weight: Node, form: str, has_outputs_first: bool
) -> quantized.Stored:
    data = graph.value(weight)
    assert data is not None
    matrix = data if has_outputs_first else data.t()
    bits = 4 if form == "int4" and matrix.shape[1] % linears.GROUP == 0 else 8
    # A table and the output layer tied to it are rounded once.
    return graph.once((weight, has_outputs_first), lambda: _rounded(matrix.float(), bits, weight))


def _rounded(matrix: torch.Tensor, bits: int, source: Node) -> quantized.Stored:
    from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

    if not matrix.isfinite().all():
        raise Refusal("its weight is not finite")
    rows, columns = matrix.shape
    block, most = (1, linears.GROUP if bits == 4 else columns), 2 ** (bits - 1) - 1
    least = -8 if bits == 4 else -127
    # Each side of 0 may use all of its codes, and nothing is clipped.
    mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
    matrix = matrix.contiguous()
    scales, zeros = choose_qparams_affine(matrix, mapping, block, torch.int8, least, most, 1e-30)
    if bits == 4:
        scales = scales.bfloat16().float()  # XNNPACK stores them so, and the codes should know.
    codes = quantize_affine(matrix, block, scales, zeros, torch.int8, least, most)
    scales = scales.reshape(rows, -1)
    return quantized.Stored(codes, scales, torch.zeros_like(scales), bits, source)


# Cases.


@quantize.cases
def _quantize() -> Iterator[Case]:
    """The weights and inputs are on each form's grid, so nothing is rounded."""
    layer = nn.Linear(64, 8)
    layer.weight.data = (randn(8, 64) * 2).round().clamp(-7, 7) / 64
    x = (randn(3, 64) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    for form, most in (("int8", 127), ("int4", 7), ("float16", 7)):
        layer.weight.data[:, ::32] = most / 64
        case = Case(copy.deepcopy(layer), x, nodes={"FullyConnected": 1}, traps=False)
        yield replace(case, options={"quantize": form})
