"""Makes the plan, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from xnnconfigs.core.config import TechniqueConfig
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization.activations import half, static
from xnnconfigs.quantization.active_techniques import HALF_MATH, STATIC_INT8, Techniques
from xnnconfigs.quantization.config import QuantizationConfig
from xnnconfigs.quantization.mixed_precision import layer_losses
from xnnconfigs.quantization.mixed_precision.budget import Budget
from xnnconfigs.quantization.model import Layer, Method
from xnnconfigs.quantization.plan import Plan
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.transforms import linear_inputs
from xnnconfigs.quantization.transforms.stream_folding import fold_streams
from xnnconfigs.quantization.weights.eligibility import choice_for
from xnnconfigs.quantization.weights.layer_rounding import round_weights


@dataclass(frozen=True)
class Planner:
    config: QuantizationConfig
    techniques: Sequence[TechniqueConfig]
    budget: Budget
    progress: Progress

    @torch.no_grad()
    def extended(self, earlier: Plan, methods: list[Method], layers: list[Layer]) -> Plan:
        """The plan for these methods too."""
        builder, progress = PlanBuilder(earlier, methods, layers), self.progress
        techniques = Techniques(self.techniques, builder.used)
        for weight in builder.open_weights:
            builder.choices[weight] = choice_for(weight, self.config)
        if techniques.is_on(STATIC_INT8):
            static.plan_static(builder, self.config, techniques, progress)
        self.budget.require_fit(builder)
        if techniques.is_on(HALF_MATH):
            half.plan_half(builder, self.config.max_loss, techniques, progress)
        has_samples = any(method.calls for method in (*earlier.methods, *methods))
        groups = linear_inputs.observed_groups(builder, techniques, progress)
        if has_samples:
            fold_streams(builder, techniques)
        linear_inputs.plan_transforms(builder, groups, techniques, progress)
        self._choose_formats(builder, has_samples and techniques.have("round"))
        mean_squares = {
            weight: squares
            for group in groups
            for weight in group.weights
            if (squares := group.mean_squares_for(builder.choices[weight].before)) is not None
        }
        round_weights(builder, techniques, mean_squares, progress)
        return builder.finished()

    def _choose_formats(self, builder: PlanBuilder, has_feedback: bool) -> None:
        """Without samples or `max_size`, groups of 32 stay."""
        weights = [
            weight
            for weight in builder.open_weights
            if (choice := builder.choices[weight]).alternatives
            if self.budget.max_size or choice.alternatives[0] != choice.format
        ]
        if weights:
            losses = layer_losses.foreseen_losses(builder, weights, has_feedback, self.progress)
            self.budget.spend(builder, losses)
