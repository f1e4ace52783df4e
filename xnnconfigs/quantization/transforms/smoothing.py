"""Finds what can divide the channels of a linear's input at no cost.

linear(norm(x) * gain)              ->  linear'(norm(x) * (gain / smoothing))
linear(silu(gate(x)) * up(x))       ->  linear'(silu(gate(x)) * up'(x))
"""

from collections.abc import Collection, Mapping

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.layers import linear_of
from xnnconfigs.core import marks
from xnnconfigs.quantization.model import Kind, Layer

aten = torch.ops.aten
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
# Each passes a positive factor for each channel on from its operand to its result.
_TRANSPARENT = (*fx.KEEPS_ELEMENTS, aten._to_copy.default, aten.type_as.default, aten.relu.default)


def target_for(readers: Collection[Layer], layers: Mapping[Node, Layer]) -> Node | None:
    """The product with a constant, the norm or the linear that only these layers' input needs.

    `layers` are the linears whose outputs can be scaled.
    """
    first = next(iter(readers))
    is_theirs = first.x.users.keys() == {layer.node for layer in readers}
    if not is_theirs or not all(layer.reads_only_as_input for layer in readers):
        return None
    waiting = [first.x]
    for node in waiting:
        if scaled_constants(first.method.facts, node) or _has_own_outputs(layers.get(node)):
            return node
        if fx.op(node) in _TRANSPARENT:
            sources = node.all_input_nodes[:1]
        else:
            sources = [a for a, b in match.product(node) if isinstance(a, Node) and a is not b]
        waiting += [source for source in sources if _is_own_operand(source, node)]
    return None


def _is_own_operand(source: Node, node: Node) -> bool:
    is_float = any(tensor.is_floating_point() for tensor in fx.tensors(source))
    return is_float and len(source.users) == 1 and fx.shape(source)[-1:] == fx.shape(node)[-1:]


def scaled_constants(graph: Facts, node: Node) -> list[Node]:
    """The constants which, scaled by channel, scale the node's result by channel."""
    found = [factor for _, factor in match.product(node) if graph.value(factor) is not None]
    named = match.call(node, *_NORMS)
    if named and named["weight"]:
        found = [constant for constant in (named["weight"], named.get("bias")) if constant]
    elif len(found) != 1:
        return []
    fits = all(
        graph.value(constant) is not None
        and fx.shape(constant)[-1:] == fx.shape(node)[-1:]
        and fx.dtype(constant) == fx.dtype(node) == torch.float32
        for constant in found
    )
    is_own = not marks.RESERVED.of(node)
    return list(dict.fromkeys(found)) if fits and is_own else []


def _has_own_outputs(layer: Layer | None) -> bool:
    linear = linear_of(layer.node) if layer else None
    if not layer or not linear or layer.kind is not Kind.LINEAR or len(layer.weight.layers) > 1:
        return False
    return linear.bias is None or layer.method.facts.value(linear.bias) is not None
