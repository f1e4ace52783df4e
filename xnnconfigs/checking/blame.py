"""Which layers a quantized model's loss comes from, and what would mend it."""

import math
from collections import defaultdict
from dataclasses import replace

from xnnconfigs.checking.accuracy import SHOWN_LAYERS, Accuracy
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization import sensitivity
from xnnconfigs.quantization.plan import Plan, Weight

_MOST_OF_IT = 0.7


def with_blame(accuracy: Accuracy, plan: Plan, progress: Progress) -> Accuracy:
    calls = {m: (m.calls or m.example)[:4] for m in plan.methods}
    losses = sensitivity.losses(plan, calls, progress)
    ranked = sorted(losses, key=lambda weight: -losses[weight])
    layers: dict[str, float] = defaultdict(float)
    for weight in ranked:
        layers[weight.name] = math.hypot(layers[weight.name], math.sqrt(losses[weight]))
    worst, left = [], _MOST_OF_IT * sum(losses.values())
    for weight in ranked[:SHOWN_LAYERS]:
        if left > 0:
            worst.append(weight)
        left -= losses[weight]
    return replace(accuracy, layers=dict(layers), advice=_advice(plan, worst))


def _advice(plan: Plan, worst: list[Weight]) -> str:
    if not worst:
        return ""
    steps = []
    if not any(method.calls for method in plan.methods):
        steps.append("give samples with calibration= (--calibration)")
    elif not plan.treats_outliers:
        steps.append("leave outlier_channels on")
    if narrow := [weight.name for weight in worst if weight.bits == 4]:
        flags = " ".join(f"--quantize {name}=int8" for name in narrow)
        steps.append(f"give the worst layers 8 bits with quantize= ({flags})")
    flags = " ".join(f"--keep-float {weight.name}" for weight in worst)
    steps.append(f"name the worst layers in keep_float= ({flags})")
    return f"To mend it, {', or '.join(steps)}."
