"""Shows the techniques each input of the linears, and plans the transforms that they choose."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.axes import is_elementwise
from xnnconfigs.analysis.graph import behind
from xnnconfigs.core.disjoint import merged
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.progress import Progress, counted
from xnnconfigs.quantization.active_techniques import Techniques
from xnnconfigs.quantization.basis import Transform
from xnnconfigs.quantization.calibration.evaluation import QuickEvaluator, each_call
from xnnconfigs.quantization.calibration.statistics import Statistics
from xnnconfigs.quantization.model import Kind, Layer, Method, Weight
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.technique import Activation, Reader
from xnnconfigs.quantization.transforms import smoothing

_ENOUGH_WORK = 1.3e11  # Multiply-adds, of a stateful program's first calls.
_ENOUGH_ROWS = 512


@dataclass(frozen=True, eq=False)
class SharedInput:
    """Weights whose linears share their inputs, as a layer's queries, keys and values do."""

    weights: list[Weight]
    layers: list[Layer]
    statistics: Statistics
    activation: Activation

    def mean_squares_for(self, transform: Transform) -> torch.Tensor | None:
        """Of each input in the new basis. An example says nothing about them."""
        if self.activation.is_example:
            return None
        if transform.blocks is not None:
            return transform.of_rows(self.activation.rows).square().mean(0)
        return transform.of_rows(transform.of_rows(self.statistics.mean_squares))


def observed_groups(
    builder: PlanBuilder, techniques: Techniques, progress: Progress
) -> list[SharedInput]:
    """Without samples, a method's example serves."""
    readers = defaultdict(list)
    for weight in builder.open_weights:
        if builder.choices[weight].is_integer and not weight.has(Kind.CONVOLUTION):
            for layer in (each for each in weight.layers if each.kind is Kind.LINEAR):
                readers[layer.x].append(weight)
    groups = [_group(builder, weights) for weights in merged(readers.values())]
    for method in builder.methods:
        watched = {
            layer.x: group
            for group in groups
            for layer in group.layers
            if layer.method is method and (method.calls or group.activation.is_example)
        }
        if watched:
            _observe(method, watched, techniques, progress)
    return [group for group in groups if group.statistics.count]


def _group(builder: PlanBuilder, weights: list[Weight]) -> SharedInput:
    layers = [each for weight in weights for each in weight.layers if each.kind is Kind.LINEAR]
    channels = weights[0].matrix.shape[1]
    choices = {weight: builder.choices[weight] for weight in weights}
    statistics = Statistics(channels)
    activation = Activation(
        "input",
        layers[0].module,
        channels,
        takes_float_channels=not any(weight.is_tied for weight in weights),
        is_example=not any(layer.method.calls for layer in layers),
        _readers=[
            Reader(weight.matrix, (*choice.alternatives, choice.format)[0])
            for weight, choice in choices.items()
            if choice.format
        ],
        _statistics=statistics,
    )
    return SharedInput(weights, layers, statistics, activation)


def _observe(
    method: Method, watched: Mapping[Node, SharedInput], techniques: Techniques, progress: Progress
) -> None:
    def observe(node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        if group := watched.get(node):
            group.statistics.add(result)
            techniques.observe(group.activation, result)
        return result

    evaluator, groups = QuickEvaluator(method.model, observe, watched), set(watched.values())
    try:
        for _ in each_call(method.calls or method.example, evaluator, progress):
            work = sum(g.statistics.count * w.matrix.numel() for g in groups for w in g.weights)
            rows = max(group.statistics.count for group in groups)
            if method.model.updated and work > _ENOUGH_WORK and rows >= _ENOUGH_ROWS:
                break
    except InputError:
        if method.calls:  # An example need not be a valid input. The check then says so.
            raise


def plan_transforms(
    builder: PlanBuilder, groups: list[SharedInput], techniques: Techniques, progress: Progress
) -> None:
    """For the inputs that no rotated stream gives."""
    layers = {layer.node: layer for layer in builder.layers}
    before_massive = {
        layers[node].weight
        for group in groups
        if group.activation.has_massive_rows
        for layer in group.layers
        for node in behind(layer.x, lambda n: n.all_input_nodes if is_elementwise(n) else ())
        if node in layers
    }
    open_weights = set(builder.open_weights)
    scalable = {
        node: layer
        for node, layer in layers.items()
        if layer.weight in open_weights and builder.choices[layer.weight].is_integer
        if not builder.choices[layer.weight].after
    }
    quicker = "pass --disable outlier_channels --disable rotation"
    for group in counted(progress, "choosing transforms: input", groups, quicker):
        if any(builder.choices[weight].before for weight in group.weights):
            continue
        by_input = defaultdict(list)
        for layer in group.layers:
            by_input[layer.x].append(layer)
        targets = [smoothing.target_for(readers, scalable) for readers in by_input.values()]
        activation = group.activation
        activation.scaling_is_free = all(_is_free(builder, target) for target in targets)
        activation.feeds_a_massive_row = not before_massive.isdisjoint(group.weights)
        transform = techniques.transform(activation)
        for weight in group.weights:
            builder.choose(weight, before=transform)
        is_folded = transform.divisors is not None and not transform.has_float_channels
        if is_folded and activation.scaling_is_free:
            _fold_divisors(builder, transform, group.layers, [t for t in targets if t], scalable)


def _is_free(builder: PlanBuilder, target: Node | None) -> bool:
    planned = builder.nodes.get(target) if target else None
    is_taken = planned is not None and (planned.drops_gain or planned.gives_new_basis)
    return target is not None and not is_taken and fx.dtype(target) == torch.float32


def _fold_divisors(
    builder: PlanBuilder,
    transform: Transform,
    readers: list[Layer],
    targets: list[Node],
    scalable: Mapping[Node, Layer],
) -> None:
    for target in targets:
        if target in scalable:
            builder.choose(scalable[target].weight, after=Transform(transform.divisors))
            builder.plan_node(target, gives_new_basis=True)
        else:
            builder.plan_node(target, factors=transform.factors)
    for layer in readers:
        builder.plan_node(layer.node, gets_divided=True)
