"""Makes the plan, step by step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from xnnconfigs.core.config import Technique
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization.activations import half, static
from xnnconfigs.quantization.active_techniques import HALF_MATH, STATIC_INT8, Techniques
from xnnconfigs.quantization.config import Recipe
from xnnconfigs.quantization.mixed_precision import layer_losses
from xnnconfigs.quantization.mixed_precision.budget import Budget
from xnnconfigs.quantization.model import Layer, Method
from xnnconfigs.quantization.plan import Plan
from xnnconfigs.quantization.plan_builder import Draft
from xnnconfigs.quantization.transforms import linear_inputs
from xnnconfigs.quantization.transforms.stream_folding import fold_streams
from xnnconfigs.quantization.weights.eligibility import choice_for
from xnnconfigs.quantization.weights.layer_rounding import round_weights


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    techniques: Sequence[Technique]
    budget: Budget
    progress: Progress

    @torch.no_grad()
    def extended(self, earlier: Plan, methods: list[Method], layers: list[Layer]) -> Plan:
        """The plan for these methods too."""
        draft, progress = Draft(earlier, methods, layers), self.progress
        techniques = Techniques(self.techniques, draft.used)
        for weight in draft.open_weights:
            draft.choices[weight] = choice_for(weight, self.recipe)
        if techniques.is_on(STATIC_INT8):
            static.plan_static(draft, self.recipe, techniques, progress)
        self.budget.require_fit(draft)
        if techniques.is_on(HALF_MATH):
            half.plan_half(draft, self.recipe.max_loss, techniques, progress)
        has_samples = any(method.calls for method in (*earlier.methods, *methods))
        groups = linear_inputs.observed_groups(draft, techniques, progress)
        if has_samples:
            fold_streams(draft, techniques)
        linear_inputs.plan_transforms(draft, groups, techniques, progress)
        self._choose_formats(draft, has_samples and techniques.have("round"))
        mean_squares = {
            weight: squares
            for group in groups
            for weight in group.weights
            if (squares := group.mean_squares_for(draft.choices[weight].before)) is not None
        }
        round_weights(draft, techniques, mean_squares, progress)
        return draft.finished()

    def _choose_formats(self, draft: Draft, has_feedback: bool) -> None:
        """Without samples or `max_size`, groups of 32 stay."""
        weights = [
            weight
            for weight in draft.open_weights
            if (choice := draft.choices[weight]).alternatives
            if self.budget.max_size or choice.alternatives[0] != choice.format
        ]
        if weights:
            losses = layer_losses.foreseen_losses(draft, weights, has_feedback, self.progress)
            self.budget.spend(draft, losses)
