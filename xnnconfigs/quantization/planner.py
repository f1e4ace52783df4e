"""The pass over whole graphs that makes the plan: formats, remedies, rounding, and the budget."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from xnnconfigs import fx
from xnnconfigs.analysis.axes import is_elementwise
from xnnconfigs.analysis.graph import behind
from xnnconfigs.core.disjoint import merged
from xnnconfigs.core.errors import InputError
from xnnconfigs.quantization import (
    budget,
    gptq,
    heap,
    outliers,
    rounding,
    sensitivity,
    smoothing,
    static,
)
from xnnconfigs.quantization.calibration import Hessian, Statistics, gather_inputs
from xnnconfigs.quantization.layers import choose_format
from xnnconfigs.quantization.outliers import Smoothing
from xnnconfigs.quantization.plan import Kind, Layer, Plan, Weight
from xnnconfigs.quantization.recipe import Recipe

_HESSIAN_BYTES = 2**29
"""The samples run again for each batch of Hessians of this size."""


@dataclass(eq=False)
class _Group:
    """Weights whose linears share their inputs, as a layer's queries, keys and values do."""

    weights: list[Weight]
    statistics: Statistics = field(init=False)

    def __post_init__(self) -> None:
        self.statistics = Statistics(self.width)

    @property
    def width(self) -> int:
        return self.weights[0].matrix.shape[1]

    @property
    def layers(self) -> list[Layer]:
        return [each for w in self.weights for each in w.layers if each.kind is Kind.LINEAR]


@dataclass
class Planner:
    plan: Plan
    recipe: Recipe
    techniques: Collection[object]  # The functions of those that are switched on.
    shares_tied_weights: bool
    progress: Callable[[str], object]
    used: Counter[object] = field(default_factory=Counter)  # How often each technique was.

    @torch.no_grad()
    def run(self, layers: Sequence[Layer]) -> None:
        """A weight that an earlier method has settled stays as it is, so it is stored once."""
        read = dict.fromkeys(layer.weight for layer in layers)
        weights = [weight for weight in read if not weight.format and not weight.why_float]
        if static.plan_static in self.techniques:
            self._plan_static(layers, weights)
        for weight in weights:
            choose_format(weight, self.recipe)
        if self.recipe.max_size:
            budget.require_fit(self.plan, self.recipe.max_size, self.shares_tied_weights)
        weights = [weight for weight in weights if weight.bits]
        groups = _groups(weights)
        gather_inputs({each: g.statistics for g in groups for each in g.layers}, self.progress)
        self.plan.treats_outliers = outliers.remedy_for in self.techniques
        if self.plan.treats_outliers:
            self._choose_remedies(groups, {layer.node: layer for layer in layers})
        if gptq.rounded_with_feedback in self.techniques:
            if not any(method.calls for method in self.plan.methods):
                raise InputError("gptq needs samples. Give them with calibration= (--calibration).")
            self._round_with_feedback(groups)
            heap.trim()
        statistics = {weight: group.statistics for group in groups for weight in group.weights}
        self._round([weight for weight in weights if not weight.rounded], statistics)
        if self.recipe.max_size:
            self._round(self._upgraded(weights, self.recipe.max_size), statistics)

    def _plan_static(self, layers: Sequence[Layer], unsettled: list[Weight]) -> None:
        for layer in layers:
            is_asked = self.recipe.format_of(layer.node) == "int8"
            layer.is_static = is_asked and static.may_be_static(layer)
        for weight in (w for w in unsettled if any(layer.is_static for layer in w.layers)):
            choose_format(weight, self.recipe)
        by_method = defaultdict(list)
        for layer in layers:
            layer.is_static = layer.is_static and layer.weight.bits == 8
            if layer.is_static:
                by_method[layer.method].append(layer)
        for method, candidates in by_method.items():
            static.plan_static(method, candidates, self.recipe.max_loss, self.progress)
        self.used[static.plan_static] += sum(layer.is_static for layer in layers)

    def _choose_remedies(self, groups: list[_Group], layers: dict[torch.fx.Node, Layer]) -> None:
        before_massive = {
            layers[node].weight
            for group in groups
            if group.statistics.count and outliers.has_massive_rows(group.statistics)
            for layer in group.layers
            for node in behind(layer.x, lambda n: n.all_input_nodes if is_elementwise(n) else ())
            if node in layers
        }
        for number, group in enumerate(groups, 1):
            if not group.statistics.count:
                continue
            self.progress(f"looking for outliers: input {number} of {len(groups)}")
            by_input = defaultdict(list)
            for layer in group.layers:
                by_input[layer.x].append(layer)
            targets = {x: smoothing.target_for(readers, layers) for x, readers in by_input.items()}
            if None in targets.values():
                cost = Smoothing.A_MULTIPLY
            elif any(t in layers or fx.dtype(t) != torch.float32 for t in targets.values() if t):
                cost = Smoothing.FREE_IN_POWERS_OF_TWO
            else:
                cost = Smoothing.FREE
            makes_massive = not before_massive.isdisjoint(group.weights)
            remedy = outliers.remedy_for(group.weights, group.statistics, cost, makes_massive)
            if not remedy:
                continue
            self.used[outliers.remedy_for] += 1
            for weight in group.weights:
                weight.remedy = remedy
            if cost is Smoothing.A_MULTIPLY or len(remedy.float_channels):
                continue
            for layer in group.layers:
                target = layer.smoothing_target = targets[layer.x]
                if target in layers:
                    layers[target].output_factors = remedy.input_factors

    def _round_with_feedback(self, groups: list[_Group]) -> None:
        wanted = [g for g in groups if g.statistics.count and any(w.bits == 4 for w in g.weights)]
        for batch in _batches(wanted):
            hessians = {}
            for group in batch:
                remedy = group.weights[0].remedy
                hessians[group] = Hessian(group.width, remedy.input_factors if remedy else None)
            gather_inputs({each: hessians[g] for g in batch for each in g.layers}, self.progress)
            for group in batch:
                self.progress(
                    f"rounding with GPTQ: input {wanted.index(group) + 1} of {len(wanted)}"
                )
                hessian = hessians.pop(group).sum
                for weight in (w for w in group.weights if w.bits == 4):
                    factors = weight.remedy.weight_factors if weight.remedy else None
                    weight.rounded = gptq.rounded_with_feedback(weight.matrix, hessian, factors)
                    self.used[gptq.rounded_with_feedback] += 1

    def _round(self, weights: list[Weight], statistics: dict[Weight, Statistics]) -> None:
        for number, weight in enumerate(weights, 1):
            self.progress(f"rounding: weight {number} of {len(weights)}")
            seen, remedy = statistics.get(weight), weight.remedy
            mean_squares = seen.mean_squares if seen and seen.count else None
            if remedy and mean_squares is not None:
                mean_squares = mean_squares * remedy.input_factors.square()
            assert weight.bits
            factors = remedy.weight_factors if remedy else None
            weight.rounded = rounding.rounded(weight.matrix, weight.bits, mean_squares, factors)

    def _upgraded(self, weights: list[Weight], max_size: int) -> list[Weight]:
        plan, shares = self.plan, self.shares_tied_weights
        calls = {method: method.calls or method.example for method in plan.methods}
        losses = sensitivity.losses(plan, calls, self.progress)
        least = budget.estimated_size(plan, shares)
        left = int(max_size * (1 - budget.SPARE)) - least
        chosen = budget.upgrades({w: losses[w] for w in weights}, left, shares)
        for weight in chosen:
            weight.format = "int8"
        plan.estimated_bytes = budget.estimated_size(plan, shares)
        plan.upgraded_bytes += plan.estimated_bytes - least
        plan.estimated_bytes -= plan.reserved_bytes
        return chosen


def _groups(weights: list[Weight]) -> list[_Group]:
    readers = defaultdict(list)
    for weight in weights:
        if not weight.has(Kind.CONVOLUTION):
            for layer in (each for each in weight.layers if each.kind is Kind.LINEAR):
                readers[layer.x].append(weight)
    return [_Group(members) for members in merged(readers.values())]


def _batches(groups: list[_Group]) -> Iterator[list[_Group]]:
    batch: list[_Group] = []
    for group in groups:
        if batch and sum(4 * each.width**2 for each in (*batch, group)) > _HESSIAN_BYTES:
            yield batch
            batch = []
        batch.append(group)
    if batch:
        yield batch
