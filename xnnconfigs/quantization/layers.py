"""Finds the layers that have a constant weight, and gives each weight its format."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.layers import convolution_of, linear_of
from xnnconfigs.core import marks
from xnnconfigs.core.dtypes import FLOATS
from xnnconfigs.core.widened import plain, rows_per_block
from xnnconfigs.quantization import signal_processing
from xnnconfigs.quantization.plan import Kind, Layer, Method, Weight
from xnnconfigs.quantization.recipe import EVERY_LAYER, FORMATS, Recipe
from xnnconfigs.quantization.rounding import GROUP_SIZE

aten = torch.ops.aten
_WIDENED = "static int8 would cost too much accuracy there"
_LEAST_FILTER = 4096
"""A smaller convolution saves few bytes, and is usually the first, which is the most delicate."""


@dataclass(frozen=True)
class _Reading:
    kind: Kind
    x: Node
    source: Node
    matrix: torch.Tensor


class Weights:
    """Finds a weight by its contents, since ties and methods may hold it under several names."""

    def __init__(self, known: list[Weight]) -> None:
        self._all = known
        self._alike: dict[Hashable, list[Weight]] = defaultdict(list)
        for weight in known:
            self._alike[_outline(weight.matrix)].append(weight)

    def layers_of(self, graph: Graph, facts: Facts, method: Method) -> list[Layer]:
        found = []
        for node in graph.nodes:
            if reading := _reading(facts, node):
                weight, module = self._weight(reading.matrix), fx.module_of(node) or node.name
                found.append(
                    Layer(
                        reading.kind, node, reading.x, reading.source, module, method, facts, weight
                    )
                )
                weight.layers.append(found[-1])
        return found

    def _weight(self, matrix: torch.Tensor) -> Weight:
        alike = self._alike[_outline(matrix)]
        for weight in alike:
            pairs = zip(_blocks(weight.matrix), _blocks(matrix), strict=True)
            if weight.matrix is matrix or all(torch.equal(*pair) for pair in pairs):
                return weight
        alike.append(Weight(matrix))
        self._all.append(alike[-1])
        return alike[-1]


def _outline(matrix: torch.Tensor) -> Hashable:
    return matrix.shape, matrix.dtype, repr(plain(matrix[-1, -8:]).tolist())


def _blocks(matrix: torch.Tensor) -> Iterable[torch.Tensor]:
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


def choose_format(weight: Weight, recipe: Recipe) -> None:
    """Tied layers stay tied, at the widest of their settings."""
    rules = [recipe.rule_for(layer.node) for layer in weight.layers]
    formats = [rule.format for rule in rules if rule and rule.format]
    weight.is_named = any(rule and rule.pattern != EVERY_LAYER for rule in rules)
    if len(formats) < len(rules):
        weight.why_float = (
            "it is tied to a layer that stays float" if formats else "you asked for it"
        )
        return
    if any(marks.RESERVED.of(layer.node) for layer in weight.layers):
        weight.why_float = "an earlier partitioner takes its layer"
        return
    wanted = max(formats, key=FORMATS.index)
    if not weight.is_named and any(map(_downsamples_a_signal, weight.layers)):
        wanted = "float16"
    weight.why_float = _obstacle(weight, wanted)
    if weight.why_float:
        weight.format = None
        return
    has_groups = weight.matrix.shape[1] % GROUP_SIZE == 0 and not weight.has(Kind.CONVOLUTION)
    weight.format = "int8" if wanted == "int4" and not has_groups else wanted


def _downsamples_a_signal(layer: Layer) -> bool:
    """A waveform's front end. One scale for a whole sound would erase its quiet parts."""
    found = None if layer.is_static else convolution_of(layer.node)
    return bool(found and len(found.stride) == 1 and found.stride[0] > 1 and not found.transposed)


def _obstacle(weight: Weight, wanted: str) -> str:
    matrix = weight.matrix
    peak = torch.stack([block.abs().max().float() for block in _blocks(matrix)]).max()
    if not peak.isfinite():
        return "it is not finite"
    if not weight.has(Kind.EMBEDDING) and (kind := signal_processing.kind_of(matrix)):
        return f"it is {kind}, which rounding would ruin"
    if wanted == "float16":
        if matrix.dtype != torch.float32:
            return "it has 16 bits already"
        return "" if peak.half().isfinite() else "it does not fit in float16"
    dynamic = (layer for layer in weight.layers if not layer.is_static)
    convolutions = [found for layer in dynamic if (found := convolution_of(layer.node))]
    is_widened = any(layer.is_widened for layer in weight.layers)
    if any(convolution.is_depthwise for convolution in convolutions):
        if is_widened:
            return _WIDENED
        return "a depthwise convolution needs static int8, with calibration and beside another"
    if convolutions and matrix.numel() < _LEAST_FILTER and not weight.is_named:
        return _WIDENED if is_widened else "it is a small convolution"
    return ""
