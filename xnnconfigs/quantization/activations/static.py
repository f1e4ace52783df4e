"""Static int8: the range of each activation, and which tensors must stay float."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.builder.taps import MOST_TAPS
from xnnconfigs.core.progress import Progress, counted
from xnnconfigs.core.qparams import QParams
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.activations.placement import Placement, place
from xnnconfigs.quantization.active_techniques import Techniques
from xnnconfigs.quantization.calibration.evaluation import QuickEvaluator, each_call
from xnnconfigs.quantization.calibration.samples import Calls
from xnnconfigs.quantization.config import QuantizationConfig
from xnnconfigs.quantization.formats import INT8
from xnnconfigs.quantization.mixed_precision import sensitivity
from xnnconfigs.quantization.mixed_precision.sensitivity import Effect, NoiseSource
from xnnconfigs.quantization.model import Layer, Method, Weight
from xnnconfigs.quantization.plan import Choice
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.technique import Activation
from xnnconfigs.quantization.weights import fake_quant
from xnnconfigs.quantization.weights.eligibility import TOO_LOSSY, choice_for

aten = torch.ops.aten
# Beyond these limits an activation is flat, so its operand needs no levels there.
_FLAT_BEYOND = {
    aten.silu.default: (-9.0, math.inf),
    aten.gelu.default: (-4.0, math.inf),
    aten.hardswish.default: (-3.0, math.inf),
    aten.hardsigmoid.default: (-3.0, 3.0),
}
# What all rounding together may cost, as `sensitivity` counts it: twice the KL for logits.
_BUDGET_OF_LOGITS, _BUDGET = 0.07, 0.04
_SHARE_OF_MAX_LOSS = 0.35
_MOST_SHARE = 0.25  # Of the budget, for one tensor.
_MOST_CHANNEL_NOISE = 0.03  # Of a channel's power, where float ops read it.
_FAINT_CONTRAST = 0.25
_LEFT_BY_FEEDBACK = 0.1  # Of the loss of rounding a filter to the nearest.


def plan_static(
    builder: PlanBuilder, config: QuantizationConfig, techniques: Techniques, progress: Progress
) -> None:
    asked = {layer for layer in builder.layers if config.format_of(layer.node) == "int8"}
    candidates = {layer for layer in asked if _may_be_static(layer)}
    open_weights = [w for w in builder.open_weights if not candidates.isdisjoint(w.layers)]
    formats = {weight: choice.format for weight, choice in builder.choices.items()}
    formats |= {weight: choice_for(weight, config, candidates).format for weight in open_weights}
    static: set[Layer] = set()
    lost: set[Layer] = set()
    floats: set[Weight] = set()
    for method in builder.methods:
        layers = [
            x for x in builder.layers_of(method) if x in candidates and formats[x.weight] is INT8
        ]
        if not layers:
            continue
        planner = _MethodPlanner(method, layers, techniques, progress)
        first = place(method.facts, [layer.node for layer in layers], ())
        found, qparams, harmful = planner.planned(first, config.max_loss)
        static |= {layer for layer in layers if layer.node in found.convolutions}
        lost |= {x for x in layers if x.node in first.convolutions - found.convolutions}
        floats |= harmful
        _plan_nodes(builder, found, qparams)
    for weight in open_weights:
        was_static = not lost.isdisjoint(weight.layers)
        builder.choices[weight] = choice_for(weight, config, static, was_static)
        if weight in floats and static.isdisjoint(weight.layers):
            builder.choices[weight] = Choice(why_float=TOO_LOSSY, is_kept_in_float=True)


def _may_be_static(layer: Layer) -> bool:
    """A convolution of one pixel is as fast with its input's own range, and more accurate."""
    found = convolution_of(layer.node)
    if not found or not layer.method.calls or fx.dtype(layer.node) != torch.float32:
        return False
    kernel = fx.shape(found.weight)[2:]
    is_lowered_as_sum = found.groups > 1 and (len(kernel) == 3 or math.prod(kernel) > MOST_TAPS)
    has_fixed_bias = not found.bias or layer.method.facts.value(found.bias) is not None
    has_pixels = set(fx.shape(layer.node)[-len(kernel) :]) != {1}
    is_transposed_volume = found.transposed and len(kernel) == 3
    return has_pixels and has_fixed_bias and not is_lowered_as_sum and not is_transposed_volume


def _plan_nodes(builder: PlanBuilder, found: Placement, qparams: Mapping[Node, QParams]) -> None:
    for node in found.convolutions:
        builder.plan_node(node, is_static=True)
    for node in found.results:
        builder.plan_node(node, result=qparams[node])
    for node, readers in found.entries.items():
        for reader in readers:
            builder.convert(node, reader, qparams[node])


@dataclass(frozen=True)
class _MethodPlanner:
    method: Method
    layers: list[Layer]
    techniques: Techniques
    progress: Progress

    def planned(
        self, first: Placement, max_loss: float | None
    ) -> tuple[Placement, dict[Node, QParams], set[Weight]]:
        """With the grids, and the weights that 8 bits would harm."""
        qparams = self._qparams(first)
        if not first.groups:
            return first, qparams, set()
        unranged = {node for group in first.groups for node in group} - qparams.keys()
        harmful = self._harmful(first, qparams, max_loss)
        weights = {each for each in harmful if isinstance(each, Weight)}
        kept_float = unranged | {each for each in harmful if isinstance(each, Node)}
        kept_float |= {source for node in kept_float for source in _rounded_with(node, first)}
        candidates = [layer.node for layer in self.layers if layer.weight not in weights]
        found = first
        while kept_float or weights:
            found = place(self.method.facts, candidates, kept_float)
            qparams = self._qparams(found)
            if not (
                unranged := {node for group in found.groups for node in group} - qparams.keys()
            ):
                break
            kept_float |= unranged
        return found, qparams, weights

    def _qparams(self, found: Placement) -> dict[Node, QParams]:
        activations = [Activation("static", fx.module_of(g[0]) or g[0].name) for g in found.groups]
        pairs = list(zip(found.groups, activations, strict=True))
        watched = {node: activation for group, activation in pairs for node in group}

        def observe(node: Node, values: Mapping[Node, Any], result: Any) -> Any:
            if node in watched:
                told = _telling_part(node, result)
                finite = told if told.sum().isfinite() else told[told.isfinite()]
                self.techniques.observe(watched[node], finite)
            return result

        evaluator = QuickEvaluator(self.method.model, observe, watched)
        for _ in each_call(self.method.calls if watched else [], evaluator, self.progress):
            pass
        qparams: dict[Node, QParams] = {}
        quicker = "pass --disable static_int8"
        for group, activation in counted(self.progress, "choosing ranges: tensor", pairs, quicker):
            if grid := self.techniques.range(activation):
                qparams |= dict.fromkeys(group, grid)
        return qparams

    def _harmful(
        self, found: Placement, qparams: Mapping[Node, QParams], max_loss: float | None
    ) -> set[Node | Weight]:
        """The tensors that 8 bits ruin, and as few more as the budget asks for, the worst first."""
        by_channel: dict[Node, torch.Tensor] = {}

        def rounding_effect(node: Node, values: Mapping[Node, Any], x: torch.Tensor) -> Effect:
            told = _telling_part(node, x)
            error = (qparams[node].rounded(told) - told).nan_to_num(0, 0, 0)
            if node in found.exits and x.dim() > 1:
                powers = torch.stack([error, told]).square().movedim(2, 1).flatten(2).sum(2)
                by_channel[node] = by_channel.get(node, 0) + powers
            return sensitivity.effect_of(error, is_by_row=False)

        sources = [NoiseSource(node, node, partial(rounding_effect, node)) for node in qparams]
        sources += [self._weight_source(x) for x in self.layers if x.node in found.convolutions]
        model = self.method.model
        sizes = outputs.vocabularies([model])
        calls = _with_faint_copies(self.method.calls)
        losses = sensitivity.losses(self.method, sources, calls, sizes, self.progress)
        meanings = {each.meaning for each in outputs.measured(model, sizes)}
        has_logits = not meanings.isdisjoint((*sensitivity.LOGITS, outputs.Meaning.PROBABILITIES))
        budget = _BUDGET_OF_LOGITS if has_logits else _BUDGET
        if max_loss:
            budget = max_loss * _SHARE_OF_MAX_LOSS * (2 if has_logits else 1)
        # A head may hold boxes beside scores, whose error is small only next to the boxes.
        kept_float: set[Node | Weight] = {
            node
            for node, (noise, signal) in by_channel.items()
            if (noise > _MOST_CHANNEL_NOISE * signal).float().mean() > 0.1 and not has_logits
        }
        left = sum(loss for key, loss in losses.items() if key not in kept_float)
        for key in sorted(losses, key=lambda key: -losses[key]):
            if key not in kept_float and (left > budget or losses[key] > _MOST_SHARE * budget):
                kept_float.add(key)
                left -= losses[key]
        return kept_float

    def _weight_source(self, layer: Layer) -> NoiseSource:
        found, matrix = convolution_of(layer.node), layer.weight.matrix.float()
        assert found
        scales = rounding.best_scales(matrix, INT8, None)
        change = rounding.nearest(matrix, scales, INT8) * scales - matrix
        if self.techniques.have("round") and not found.is_depthwise:
            change *= _LEFT_BY_FEEDBACK**0.5

        def effect(values: Mapping[Node, Any], result: torch.Tensor) -> Effect:
            error = fake_quant.convolved(found, values[layer.x], change).reshape(result.shape)
            return sensitivity.effect_of(error, is_by_row=False)

        return NoiseSource(layer.weight, layer.node, effect)


def _with_faint_copies(calls: Calls) -> Calls:
    """Adds a copy with less contrast after every third call.

    A fixed range leaves a hazy picture or a quiet sound only a few levels, and its rounding errors
    do not average out. Such inputs lose the most, and the samples may hold none of them.
    """

    def faint(x: Any) -> Any:
        if not torch.is_tensor(x) or not x.is_floating_point() or x.dim() < 3:
            return x
        return torch.lerp(x.mean(tuple(range(2, x.dim())), keepdim=True), x, _FAINT_CONTRAST)

    found = []
    for number, call in enumerate(calls, 1):
        found += [call, [faint(x) for x in call]] if number % 3 == 0 else [call]
    return found


def _telling_part(node: Node, x: torch.Tensor) -> torch.Tensor:
    limits = [_FLAT_BEYOND.get(fx.op(user), (-math.inf, math.inf)) for user in node.users]
    return x.clamp(min(low for low, _ in limits), max(high for _, high in limits))


def _rounded_with(node: Node, found: Placement) -> list[Node]:
    """A clamp's result is its kernel's, so that must stay float too."""
    if node not in found.results:
        return []
    return [
        n for n in node.all_input_nodes[:1] if n in found.convolutions and n not in found.results
    ]
