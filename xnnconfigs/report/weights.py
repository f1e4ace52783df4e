"""What `quantize=` gave each weight, and why a large one stayed float."""

from collections.abc import Mapping

import torch

from xnnconfigs import fx
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.quantization.formats import FLOAT16
from xnnconfigs.quantization.model import Layer, Weight
from xnnconfigs.quantization.plan import Choice, Plan
from xnnconfigs.report.model import StoredWeight

_LARGE = 4096


def records(plan: Plan, refused: Mapping[Weight, str]) -> list[StoredWeight]:
    """`refused` says why a weight that the plan rounds has stayed float."""
    choices = {**plan.choices, **{w: Choice(why_float=why) for w, why in refused.items()}}
    halves = {
        layer.weight for m in plan.methods for layer in plan.layers_of(m) if _is_half(plan, layer)
    }
    choices |= dict.fromkeys(halves, Choice(FLOAT16))
    found = [
        _record(weight, choice)
        for weight, choice in choices.items()
        if choice.format or weight.matrix.numel() >= _LARGE or choice.is_kept_in_float
    ]
    for method in plan.methods:
        model, counted = method.model, {layer.source for layer in plan.layers_of(method)}
        for node, data in model.stored.items():
            is_large = torch.is_tensor(data) and data.is_floating_point() and data.numel() >= _LARGE
            if not is_large or node in counted or model.facts.value(node) is None:
                continue
            if max(data.shape) == data.numel():  # A bias or a norm's gain.
                continue
            readers = ", ".join(sorted({fx.base_name(user) or "the caller" for user in node.users}))
            name = model.buffers.get(node) or fx.module_of(next(iter(node.users))) or node.name
            reason = f"it is read by {readers}, which takes no quantized weight"
            found.append(StoredWeight(name, dtype_name(data.dtype), data.nbytes, reason))
    return found


def _is_half(plan: Plan, layer: Layer) -> bool:
    planned = plan.nodes[layer.method].get(layer.node.name)
    return planned is not None and planned.is_half


def _record(weight: Weight, choice: Choice) -> StoredWeight:
    matrix, before = weight.matrix, choice.before
    if not choice.format:
        dtype, is_kept = dtype_name(matrix.dtype), choice.is_kept_in_float
        return StoredWeight(weight.name, dtype, matrix.nbytes, choice.why_float, widened=is_kept)
    return StoredWeight(
        weight.name,
        choice.format.name,
        choice.format.size(*matrix.shape),
        smoothed=before.divisors is not None and before.across is None,
        float_channels=len(before.float_channels),
        static=choice.is_static,
        widened=choice.is_kept_in_float,
        group_size=choice.format.group_size,
        rotated=before.blocks is not None or choice.after.blocks is not None,
        kernel=choice.format.kernel,
    )
