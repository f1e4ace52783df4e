"""Puts one layer's rounded weight into the graph, with what its transforms take at run time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from xnnconfigs import GraphEditor, fx
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.layers import Linear, convolution_of, linear_of
from xnnconfigs.configs.quantized import convolutions, embeddings, linears
from xnnconfigs.configs.quantized.rotated import with_rotation
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization.basis import Transform
from xnnconfigs.quantization.model import Kind, Layer
from xnnconfigs.quantization.plan import Choice, NodePlan

aten = torch.ops.aten


def quantized(graph: GraphEditor, node: Node, planned: NodePlan, choice: Choice) -> Node:
    assert planned.layer
    layer, rounded, linear = planned.layer, choice.rounded, linear_of(node)
    if rounded is None:
        return _in_float16(graph, node, layer)
    if convolution := convolution_of(node):
        return convolutions.with_int8_filter(graph, convolution, rounded, planned.is_static)
    if linear:
        return _linear(graph, node, linear, planned, choice)
    table, indices = node.all_input_nodes
    rows = embeddings.lookup(graph, _constants(graph, choice, table), indices)
    if not planned.gives_new_basis:  # It is stored for the linear that is tied to it.
        rows = with_rotation(graph, rows, *choice.before.inverse_rotation)
        rows = _scaled(graph, rows, choice.before.factors)
        rows = _with_float_columns(graph, rows, indices, layer, choice.before)
    return graph.cast(rows, fx.dtype(node))


def _in_float16(graph: GraphEditor, node: Node, layer: Layer) -> Node:
    if layer.kind is Kind.EMBEDDING:
        table = graph.constant(layer.weight.matrix.half(), like=node.all_input_nodes[0])
        return graph.cast(graph.call(aten.embedding.default, table, node.args[1]), torch.float32)
    linear, matrix = linear_of(node), layer.weight.matrix
    weight = linear.weight if linear else node.all_input_nodes[1]
    data = (
        (matrix if linear.has_outputs_first else matrix.t()) if linear else value_of(graph, weight)
    )
    wide = graph.cast(graph.constant(data.half(), like=weight), torch.float32)
    return graph.call(fx.op(node), *(wide if a is weight else a for a in node.args), **node.kwargs)


def _linear(
    graph: GraphEditor, node: Node, linear: Linear, planned: NodePlan, choice: Choice
) -> Node:
    assert planned.layer and choice.rounded
    weight, before, after, x = planned.layer.weight, choice.before, choice.after, linear.x
    if before and not planned.gets_new_basis:
        x = graph.cast(x, torch.float32)
        if not planned.gets_divided:
            x = _scaled(graph, x, _input_factors(graph, before, weight.matrix.shape[1]))
        x = graph.cast(with_rotation(graph, x, before.blocks, before.across), fx.dtype(linear.x))
    bias, is_undone = linear.bias, bool(after) and not planned.gives_new_basis
    if bias and after and not is_undone:
        bias = graph.constant(after.of_rows(value_of(graph, bias)), like=bias)
    like = linear.weight.all_input_nodes[0] if linear.weight.all_input_nodes else linear.weight
    constants = graph.once(weight, lambda: _constants(graph, choice, like))
    own_bias = None if is_undone else bias
    result = linears.quantized_matmul(graph, x, constants, own_bias, choice.rounded.bits, True)
    if before.has_float_channels:
        columns = after.of_rows(plain(weight.matrix.t()[before.float_channels]).float()).t()
        floats = graph.constant(columns.to(fx.dtype(node)), like=like)
        picked = graph.once((linear.x, id(before)), lambda: _picked(graph, linear.x, before))
        result = graph.call(
            aten.add.Tensor, result, graph.call(aten.linear.default, picked, floats)
        )
    if not is_undone:
        return result
    # An earlier method has stored the weight for readers that this one does not have.
    result = with_rotation(graph, graph.cast(result, torch.float32), *after.inverse_rotation)
    result = graph.cast(_scaled(graph, result, after.divisors), fx.dtype(node))
    return graph.call(aten.add.Tensor, result, bias) if bias else result


def _constants(graph: GraphEditor, choice: Choice, like: Node) -> list[Node]:
    assert choice.rounded
    return [graph.constant(x, like=like) for x in (choice.rounded.values, choice.rounded.scales)]


def _input_factors(graph: GraphEditor, transform: Transform, channels: int) -> Tensor | None:
    if not transform.has_float_channels:
        return transform.factors
    factors = torch.ones(channels) if transform.factors is None else transform.factors
    return graph.once(id(transform), lambda: factors.index_fill(0, transform.float_channels, 0))


def _scaled(graph: GraphEditor, x: Node, factors: Tensor | None) -> Node:
    if factors is None:
        return x
    return graph.call(aten.mul.Tensor, x, graph.once(id(factors), lambda: graph.constant(factors)))


def _picked(graph: GraphEditor, x: Node, transform: Transform) -> Node:
    """XNNPACK has no gather, and one small matmul is faster than a slice for each channel."""
    one_hot = F.one_hot(transform.float_channels, fx.shape(x)[-1]).to(torch.int8)
    constants = [graph.constant(one_hot), graph.constant(torch.ones(len(one_hot), 1))]
    return linears.quantized_matmul(graph, x, constants, None, 8, quantize_input=False)


def _with_float_columns(
    graph: GraphEditor, rows: Node, indices: Node, layer: Layer, transform: Transform
) -> Node:
    """An earlier method's linear may have left some columns out of the integers."""
    lost = transform.float_channels
    if transform.divisors is not None:
        lost = torch.cat([lost, (transform.divisors == 0).nonzero().flatten()]).unique()
    if not len(lost):
        return rows
    matrix = layer.weight.matrix
    columns = graph.constant(plain(matrix.t()[lost]).t().float())
    spread = graph.constant(F.one_hot(lost, matrix.shape[1]).t().float())
    extra = graph.call(
        aten.linear.default, graph.call(aten.embedding.default, columns, indices), spread
    )
    kept = graph.constant(torch.ones(matrix.shape[1]).index_fill(0, lost, 0))
    return graph.call(aten.add.Tensor, graph.call(aten.mul.Tensor, rows, kept), extra)
