"""What each weight's rounding would lose in each format, and what it has lost in its own."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from xnnconfigs.analysis import outputs
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.formats import Format
from xnnconfigs.quantization.mixed_precision import sensitivity
from xnnconfigs.quantization.mixed_precision.budget import Losses
from xnnconfigs.quantization.mixed_precision.sensitivity import Effect, NoiseSource
from xnnconfigs.quantization.model import Kind, Layer, Weight
from xnnconfigs.quantization.plan import Choice, Plan
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.weights import fake_quant

_SAMPLED_ROWS = 128
_WORK = 1.3e11  # Weights times rows.
_LEAST_ROWS, _MOST_ROWS = 512, 2048
_PRINCIPAL = 24
_BLAMED_CALLS = 4


def foreseen_losses(
    builder: PlanBuilder, weights: list[Weight], has_feedback: bool, progress: Progress
) -> Losses:
    """Rounding errors count as white noise, whose variance goes by the format."""
    powers, shares = {}, {}
    for weight in weights:
        powers[weight], shares[weight] = _noise(weight, builder.choices[weight])
    rows = int(_WORK / sum(weight.matrix.numel() for weight in weights))
    rows = min(max(rows, _LEAST_ROWS), _MOST_ROWS)
    sizes = outputs.vocabularies(method.model for method in builder.methods)
    total: dict[Weight, float] = defaultdict(float)
    for method in builder.methods:
        sources = [
            NoiseSource(
                w,
                layer.node,
                partial(_noise_effect, layer, builder.choices[w], powers[w], has_feedback),
            )
            for layer in builder.layers_of(method)
            if (w := layer.weight) in powers
        ]
        calls = method.calls or method.example
        for weight, loss in sensitivity.losses(
            method, sources, calls, sizes, progress, rows
        ).items():
            total[weight] += loss
    # A weight that the samples did not reach, such as an expert's, counts as a typical one.
    by_element = torch.tensor([loss / w.matrix.numel() for w, loss in total.items() if loss > 0])
    usual = float(by_element.median()) if len(by_element) else 1.0
    return {
        w: {
            form: share * (total[w] or usual * w.matrix.numel())
            for form, share in shares[w].items()
        }
        for w in weights
    }


def _noise(weight: Weight, choice: Choice) -> tuple[torch.Tensor, dict[Format, float]]:
    """The mean square of each row, and the share of it that each format turns into noise."""
    powers, samples = [], []
    for span in choice.blocks_of(weight):
        block = choice.matrix_of(weight, span)
        powers.append(block.square().mean(1))
        samples.append(block[:: max(len(weight.matrix) // _SAMPLED_ROWS, 1)].clone())
    sample, shares = torch.cat(samples), {}
    for format in choice.alternatives:
        scales = rounding.best_scales(sample, format, torch.ones(sample.shape[1]))
        rounded = rounding.dequantized(rounding.nearest(sample, scales, format), scales)
        errors = (rounded - sample).square().sum(1) / sample.square().sum(1).clamp(min=1e-30)
        shares[format] = float(errors.mean())
    return torch.cat(powers), shares


def _noise_effect(
    layer: Layer,
    choice: Choice,
    powers: torch.Tensor,
    has_feedback: bool,
    values: Mapping[Node, Any],
    result: torch.Tensor,
) -> Effect:
    """For noise that is as strong as the weights themselves."""
    x = values[layer.x].detach()
    if layer.kind is Kind.EMBEDDING:
        return lambda gradient: float(
            powers[x.flatten()] @ _squares(choice.before.of_rows(gradient)).sum(1)
        )
    rows = choice.before.of_rows(x.float()).reshape(-1, x.shape[-1]).nan_to_num(0, 0, 0)
    energies = (_without_principal(rows) if has_feedback else rows).square().sum(1)
    return lambda gradient: float(energies @ (_squares(choice.after.of_weight(gradient)) @ powers))


def _squares(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.reshape(-1, gradient.shape[-1]).square().nan_to_num_(0, 0, 0)


def _without_principal(rows: torch.Tensor) -> torch.Tensor:
    """Error feedback all but removes the error along the directions that the inputs share."""
    count = min(_PRINCIPAL, len(rows) // 8, rows.shape[1] // 8)
    if not count:
        return rows
    units = F.normalize(rows, dim=1)
    mixes = torch.randn(len(rows), count, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(rows.t() @ (units @ (units.t() @ mixes))).Q
    return torch.addmm(rows, rows @ basis, basis.t(), alpha=-1)


def losses_in(plan: Plan, progress: Progress) -> dict[Weight, float]:
    """What each layer of a finished plan loses by itself."""
    sizes = outputs.vocabularies(method.model for method in plan.methods)
    total: dict[Weight, float] = defaultdict(float)
    for method, nodes in plan.nodes.items():
        sources = [
            NoiseSource(
                layer.weight,
                layer.node,
                partial(_effect, layer, plan.choices[layer.weight], each.is_static),
            )
            for each in nodes.values()
            if (layer := each.layer)
        ]
        calls = (method.calls or method.example)[:_BLAMED_CALLS]
        for weight, loss in sensitivity.losses(method, sources, calls, sizes, progress).items():
            total[weight] += loss
    return total


def _effect(
    layer: Layer, choice: Choice, is_static: bool, values: Mapping[Node, Any], result: torch.Tensor
) -> Effect:
    matrix, seen = None, values[layer.x]
    if layer.kind is not Kind.EMBEDDING:
        matrix = fake_quant.stored_matrix(layer.weight, choice)
        seen = fake_quant.seen_by(layer, choice, seen, is_static)
    error = fake_quant.result_of(layer, choice, matrix, seen, values).float() - result.float()
    return sensitivity.effect_of(error, is_by_row=layer.kind is not Kind.CONVOLUTION)
