"""Finds the layers that have a constant weight."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.layers import convolution_of, linear_of
from xnnconfigs.core.dtypes import FLOATS
from xnnconfigs.core.widened import plain, rows_per_block
from xnnconfigs.quantization.model import Kind, Layer, Method, Weight

aten = torch.ops.aten


@dataclass(frozen=True)
class _Reading:
    kind: Kind
    x: Node
    source: Node
    matrix: torch.Tensor


class Weights:
    """Finds a weight by its contents, since ties and methods may hold it under several names."""

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[Weight]] = defaultdict(list)

    def layers_of(self, method: Method) -> list[Layer]:
        found = []
        for node in method.model.graph.nodes:
            if reading := _reading(method.facts, node):
                weight, module = self._weight(reading.matrix), fx.module_of(node) or node.name
                layer = Layer(reading.kind, node, reading.x, reading.source, module, method, weight)
                weight.layers.append(layer)
                found.append(layer)
        return found

    def _weight(self, matrix: torch.Tensor) -> Weight:
        alike = self._alike[_outline(matrix)]
        for weight in alike:
            pairs = zip(row_blocks(weight.matrix), row_blocks(matrix), strict=True)
            if weight.matrix is matrix or all(torch.equal(*pair) for pair in pairs):
                return weight
        alike.append(Weight(matrix))
        return alike[-1]


def _outline(matrix: torch.Tensor) -> Hashable:
    return matrix.shape, matrix.dtype, repr(plain(matrix[-1, -8:]).tolist())


def row_blocks(matrix: torch.Tensor) -> Iterable[torch.Tensor]:
    return map(plain, matrix.split(rows_per_block(matrix.shape[1])))


def _reading(facts: Facts, node: Node) -> _Reading | None:
    linear, convolution = linear_of(node), convolution_of(node)
    if linear:
        kind, x, source, is_turned = (
            Kind.LINEAR,
            linear.x,
            linear.weight,
            not linear.has_outputs_first,
        )
    elif convolution:
        kind, x, source, is_turned = Kind.CONVOLUTION, convolution.x, convolution.weight, False
    elif fx.op(node) is aten.embedding.default:
        (source, x), kind, is_turned = node.all_input_nodes, Kind.EMBEDDING, False
    else:
        return None
    while permutation(source) == (1, 0):  # A transposed weight that others read is not folded.
        source, is_turned = source.all_input_nodes[0], not is_turned
    data = facts.value(source)
    if data is None or data.dtype not in FLOATS or not data.numel() or fx.is_quantization(x):
        return None
    if convolution:
        return _Reading(kind, x, source, convolution.by_output(data).flatten(1))
    return _Reading(kind, x, source, data.t() if is_turned else data)
