"""Which layers a quantized model's loss comes from, and what would mend it."""

import math
from collections import defaultdict
from dataclasses import replace

from xnnconfigs.checking.accuracy.summary import SHOWN_LAYERS, Accuracy
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization.mixed_precision import layer_losses
from xnnconfigs.quantization.model import Weight
from xnnconfigs.quantization.plan import Plan

_MOST_OF_IT = 0.7


def with_blame(accuracy: Accuracy, plan: Plan, off: list[str], progress: Progress) -> Accuracy:
    """`off` names the techniques that the user has switched off."""
    losses = layer_losses.losses_in(plan, progress)
    ranked = sorted(losses, key=lambda weight: -losses[weight])
    layers: dict[str, float] = defaultdict(float)
    for weight in ranked:
        layers[weight.name] = math.hypot(layers[weight.name], math.sqrt(losses[weight]))
    worst, left = [], _MOST_OF_IT * sum(losses.values())
    for weight in ranked[:SHOWN_LAYERS]:
        if left > 0:
            worst.append(weight)
        left -= losses[weight]
    return replace(accuracy, layers=dict(layers), advice=_advice(plan, worst, off))


def _advice(plan: Plan, worst: list[Weight], off: list[str]) -> str:
    if not worst:
        return "To mend it, give samples with calibration=, or leave out half_math." * any(
            each.is_half for nodes in plan.nodes.values() for each in nodes.values()
        )
    steps = []
    if not any(method.calls for method in plan.methods):
        steps.append("give samples with calibration= (--calibration)")
    if off:
        steps.append(f"leave {' and '.join(off)} on")
    if narrow := [w.name for w in worst if (form := plan.choices[w].format) and form.bits == 4]:
        flags = " ".join(f"--quantize {name}=int8" for name in narrow)
        steps.append(f"give the worst layers 8 bits with quantize= ({flags})")
    flags = " ".join(f"--keep-float {weight.name}" for weight in worst)
    steps.append(f"name the worst layers in keep_float= ({flags})")
    return f"To mend it, {', or '.join(steps)}."
