"""`quantize=`: applies the plan to the graph."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.streams import gain_of
from xnnconfigs.configs.quantized import activations, layers
from xnnconfigs.configs.quantized.rotated import with_rotation
from xnnconfigs.configs.samples import linear_on_grid
from xnnconfigs.core.qparams import QParams
from xnnconfigs.pipeline.prepare.editor import plan_at
from xnnconfigs.quantization.basis import rotated
from xnnconfigs.quantization.plan import Conversion, NodePlan
from xnnconfigs.quantization.transforms import smoothing

aten = torch.ops.aten


@rewrite(phase="quantize", requires=["quantized_linear", "quantized_convolution"])
def quantize(graph: GraphEditor, node: Node) -> Node | None:
    """Applies the partitioner's `quantize` to linears, convolutions and embeddings.

        linear(x, w)  ->  quantized_product(transform(x), integers, scales)

    Without samples, "int4" uses groups of 32. It gives 8 bits to a convolution, and to a layer
    whose inputs are no multiple of 32.
    """
    planned, choice = plan_at(graph, node)
    if planned is None:
        return None
    _convert_operands(graph, node, planned)
    if planned.factors is not None:
        for constant in smoothing.scaled_constants(graph, node):
            data = value_of(graph, constant) * planned.factors
            node.replace_input_with(constant, graph.constant(data, like=constant))
    if planned.is_half:
        return _in_half(graph, node)
    if planned.drops_gain:
        return _without_gain(graph, node)
    if planned.layer and choice:
        result = layers.quantized(graph, node, planned, choice)
    elif planned.result:
        result = graph.call(fx.op(node), *node.args, **node.kwargs)
    else:
        return node
    return activations.rounded(graph, result, planned.result) if planned.result else result


def _convert_operands(graph: GraphEditor, node: Node, planned: NodePlan) -> None:
    indices = count()

    def converted(operand: Node) -> Node:
        conversion = planned.operands.get(next(indices))
        return _converted(graph, operand, conversion) if conversion else operand

    node.args, node.kwargs = map_arg((node.args, node.kwargs), converted)


def _converted(graph: GraphEditor, x: Node, conversion: Conversion) -> Node:
    if isinstance(conversion, QParams):
        return activations.rounded(graph, x, conversion)
    turn = conversion.transform
    matrices = turn.inverse_rotation if conversion.is_undone else (turn.blocks, turn.across)
    if (data := graph.value(x)) is not None:
        return graph.once((x, "rotated"), lambda: graph.constant(rotated(data, *matrices), like=x))
    return with_rotation(graph, x, *matrices)


def _without_gain(graph: GraphEditor, node: Node) -> Node:
    found = gain_of(graph, node)
    assert found
    if fx.op(node) is not aten.rms_norm.default:
        return found[0]
    named = fx.arguments(node)
    return graph.call(
        aten.rms_norm.default, found[0], named["normalized_shape"], None, named["eps"]
    )


def _in_half(graph: GraphEditor, node: Node) -> Node:
    """The casts between two such nodes cancel."""

    def narrowed(x: Node) -> Node:
        if fx.dtype(x) != torch.float32:
            return x
        if (data := graph.value(x)) is not None:
            return graph.once((x, "half"), lambda: graph.constant(data.half(), like=x))
        source = x.all_input_nodes[0] if fx.op(x) is aten._to_copy.default else x
        return graph.cast(source if fx.dtype(source) == torch.float16 else x, torch.float16)

    args, kwargs = map_arg((node.args, node.kwargs), narrowed)
    return graph.cast(graph.call(fx.op(node), *args, **kwargs), torch.float32)


# Cases.


@quantize.cases
def _quantize() -> Iterator[Case]:
    for name, most in (("int8", 127), ("int4", 7), ("float16", 7)):
        case = Case(*linear_on_grid(most), nodes={"FullyConnected": 1}, traps=False)
        yield replace(case, options={"quantize": name})
