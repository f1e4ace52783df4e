"""Rounds each weight: with samples layer by layer, for its inputs in the quantized model."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.graph import operands_of
from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.core import heap
from xnnconfigs.core.progress import Progress, counted
from xnnconfigs.core.qparams import QParams
from xnnconfigs.core.sizes import product
from xnnconfigs.quantization.active_techniques import Techniques
from xnnconfigs.quantization.calibration.evaluation import evaluated
from xnnconfigs.quantization.calibration.hessian import HessianSums
from xnnconfigs.quantization.calibration.layerwise import Layerwise
from xnnconfigs.quantization.calibration.samples import Calls
from xnnconfigs.quantization.model import Kind, Layer, Method, Weight
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.rounding import Rounded
from xnnconfigs.quantization.technique import Block
from xnnconfigs.quantization.weights import fake_quant

_LEAST_CALLS = 4
_PATCHES = 16384  # For one convolution, from all calls.
_MOST_BYTES = 2**28  # Of one activation, from all calls.


def round_weights(
    builder: PlanBuilder,
    techniques: Techniques,
    mean_squares: Mapping[Weight, torch.Tensor],
    progress: Progress,
) -> None:
    """A weight that several methods read is rounded for the one with the most samples."""
    if techniques.have("round"):
        for method in sorted(builder.methods, key=lambda each: -_elements(each.calls)):
            if method.calls:
                with heap.reused() if _has_large_layers(builder, method) else nullcontext():
                    _Pass(builder, method, techniques).run(progress)
                heap.collect()
    left = [weight for weight in builder.open_weights if _is_due(builder, weight)]
    for weight in counted(progress, "rounding: weight", left, "pass --quantize int8"):
        _round(builder, weight, techniques, None, mean_squares.get(weight))


def _elements(calls: Calls) -> int:
    return sum(x.numel() for call in calls for x in call if isinstance(x, torch.Tensor))


def _has_large_layers(builder: PlanBuilder, method: Method) -> bool:
    """Whether a Hessian is among the tensors that cost page faults."""
    widths = (each.weight.matrix.shape[1] for each in builder.layers_of(method))
    return 4 * max(widths, default=0) ** 2 >= heap.LEAST_MAPPED_BYTES


def _is_due(builder: PlanBuilder, weight: Weight) -> bool:
    return builder.choices[weight].is_integer and builder.choices[weight].rounded is None


def _round(
    builder: PlanBuilder,
    weight: Weight,
    techniques: Techniques,
    hessians: list[HessianSums] | None,
    mean_squares: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> None:
    """`moments` has one entry for each group of a convolution."""
    choice, (rows, columns) = builder.choices[weight], weight.matrix.shape
    assert choice.format
    result, spans = Rounded.empty(rows, columns, choice.format), choice.blocks_of(weight)
    if hessians and len(hessians) > 1:
        step = rows // len(hessians)
        spans = [slice(start, start + step) for start in range(0, rows, step)]
    for number, span in enumerate(spans):
        matrix, seen = choice.matrix_of(weight, span), hessians and hessians[number % len(hessians)]
        block = Block(weight.name, matrix, choice.format, mean_squares=mean_squares)
        if seen and seen.count:
            drift = None if len(weight.layers) > 1 else seen.drift(matrix, span, residual)
            hessian, squares = seen.hessian, seen.hessian.diagonal()
            block = Block(weight.name, matrix, choice.format, hessian, seen.count, drift, squares)
        result.fill(span.start, *techniques.round(block))
    builder.choose(weight, rounded=result)


class _Pass:
    """The float model and the quantized one, side by side."""

    def __init__(self, builder: PlanBuilder, method: Method, techniques: Techniques) -> None:
        self._builder, self._techniques, self._method = builder, techniques, method
        self._layers = {layer.node: layer for layer in builder.layers_of(method)}
        self._due = [
            layer
            for layer in self._layers.values()
            if _is_due(builder, layer.weight) and _has_inputs_to_weigh(layer)
        ]
        self._gathered: dict[Weight, list[HessianSums]] = {}
        self._shared: tuple[object, list[HessianSums]] | None = None
        self._last_input: object = None
        self._inputs: dict[int, torch.Tensor] = {}  # By the call's number.
        self._matrices: dict[Node, torch.Tensor] = {}

    def run(self, progress: Progress) -> None:
        if not self._due:
            return
        model, stops = self._method.model, [layer.node for layer in self._due]
        calls = _affordable(self._method, self._due)
        floats, quantized = (
            Layerwise(model, calls, stops),
            Layerwise(model, calls, stops, self._compute),
        )
        last_use = {layer.weight: layer for layer in self._due}
        for layer in counted(progress, "rounding: layer", self._due, "pass --disable gptq"):
            floats.advance_to(layer.node)
            quantized.advance_to(layer.node)
            self._matrices.clear()
            hessians = self._hessians(layer, floats, quantized)
            if layer is last_use[layer.weight]:
                residual = self._residual(layer, floats, quantized)
                _round(self._builder, layer.weight, self._techniques, hessians, residual=residual)
                self._gathered.pop(layer.weight, None)

    def _hessians(self, layer: Layer, floats: Layerwise, quantized: Layerwise) -> list[HessianSums]:
        choice, found = self._builder.choices[layer.weight], convolution_of(layer.node)
        key = layer.x, id(choice.before)
        is_alone = len(layer.weight.layers) == 1
        if is_alone and not found and self._shared and self._shared[0] == key:
            return self._shared[1]
        self._shared = None
        columns, groups = layer.weight.matrix.shape[1], found.groups if found else 1
        hessians = self._gathered.get(layer.weight) or [HessianSums(columns) for _ in range(groups)]
        for number, (exact, rough) in enumerate(zip(floats.values, quantized.values, strict=True)):
            inputs = [self._seen(layer, number, rough)]
            if is_alone and not fx.data_sizes(layer.node):  # Else the two may route rows apart.
                inputs.append(choice.before.of_rows(exact[layer.x].float()))
            if found:
                most = max(_PATCHES // len(floats.values), 1)
                inputs = [fake_quant.patches(found, x, most, number) for x in inputs]
            for group, each in enumerate(hessians):
                each.add(*(x.reshape(-1, groups, columns)[:, group] for x in inputs))
        if is_alone:
            self._shared = key, hessians
        else:
            self._gathered[layer.weight] = hessians
        return hessians

    def _residual(
        self, layer: Layer, floats: Layerwise, quantized: Layerwise
    ) -> torch.Tensor | None:
        """The error of the stream that the layer's result is added to, which it can make up for."""
        if layer.kind is not Kind.LINEAR or len(layer.node.users) != 1 or fx.data_sizes(layer.node):
            return None
        for own, other in match.sum(next(iter(layer.node.users))):
            is_held = isinstance(other, Node) and other in floats.values[0]
            if (
                own is layer.node
                and is_held
                and fx.dtype(other)
                and fx.shape(other) == fx.shape(own)
            ):
                pairs = zip(floats.values, quantized.values, strict=True)
                errors = [(a[other] - b[other]).reshape(-1, fx.shape(own)[-1]) for a, b in pairs]
                return self._builder.choices[layer.weight].after.of_rows(torch.cat(errors).float())
        return None

    def _seen(self, layer: Layer, number: int, values: Mapping[Node, Any]) -> torch.Tensor:
        """The last input is kept, since its layers and their moments all need it."""
        planned, choice = self._builder.nodes.get(layer.node), self._builder.choices[layer.weight]
        key = layer.x if layer.kind is Kind.LINEAR else layer.node, id(choice.before)
        if key != self._last_input:
            self._last_input, self._inputs = key, {}
        if number in self._inputs:
            return self._inputs[number]
        x = self._operands(layer.node, values)[layer.x]
        is_static = planned is not None and planned.is_static
        return self._inputs.setdefault(number, fake_quant.seen_by(layer, choice, x, is_static))

    def _operands(self, node: Node, values: Mapping[Node, Any]) -> Mapping[Node, Any]:
        planned, operands = self._builder.nodes.get(node), operands_of(node)
        conversions = planned.operands.items() if planned else ()
        qparams = {operands[at]: each for at, each in conversions if isinstance(each, QParams)}
        return {n: qparams[n].rounded(values[n]) if n in qparams else values[n] for n in operands}

    def _compute(self, node: Node, number: int, values: Mapping[Node, Any]) -> Any:
        layer, planned = self._layers.get(node), self._builder.nodes.get(node)
        if (
            layer
            and layer.kind is not Kind.EMBEDDING
            and self._builder.choices[layer.weight].rounded
        ):
            choice = self._builder.choices[layer.weight]
            if node not in self._matrices:
                self._matrices[node] = fake_quant.stored_matrix(layer.weight, choice)
            seen = self._seen(layer, number, values)
            result = fake_quant.result_of(layer, choice, self._matrices[node], seen, values)
        else:
            result = evaluated(node, self._operands(node, values))
        return planned.result.rounded(result) if planned and planned.result else result


def _has_inputs_to_weigh(layer: Layer) -> bool:
    """A depthwise filter has too few weights to make up for each other."""
    found = convolution_of(layer.node)
    return layer.kind is Kind.LINEAR or bool(found and not found.is_depthwise)


def _affordable(method: Method, layers: Iterable[Layer]) -> Calls:
    """The first calls, as far as their largest activations fit in memory."""
    sizes = {product(fx.shape(layer.x)) for layer in layers if not fx.data_sizes(layer.x)}
    total = 0
    for count, call in enumerate(method.calls):
        known = {
            size: number
            for node, x in zip(method.model.inputs, call, strict=True)
            for size, number in (
                zip(fx.shape(node), x.shape, strict=True) if fx.dtype(node) else ()
            )
            if fx.is_dynamic(size)
        }
        values = (size.subs(known) if fx.is_dynamic(size) else size for size in sizes)
        total += 4 * max((int(n) for n in values if not fx.is_dynamic(n)), default=0)
        if total > _MOST_BYTES and count >= _LEAST_CALLS:
            return method.calls[:count]
    return method.calls
