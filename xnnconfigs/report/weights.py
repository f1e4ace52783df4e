"""What `quantize=` gave each weight, and why a large one stayed float."""

import torch

from xnnconfigs import fx
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.quantization.plan import Plan, Weight
from xnnconfigs.quantization.rounding import stored_bytes
from xnnconfigs.report.model import StoredWeight

_LARGE = 4096


def records(plan: Plan) -> list[StoredWeight]:
    found = [
        _record(w)
        for w in plan.weights
        if not w.why_float or w.matrix.numel() >= _LARGE or w.layers[0].is_widened
    ]
    for method in plan.methods:
        model, counted = method.float_model, plan.constants_of(method)
        for node, data in model.stored.items():
            is_large = torch.is_tensor(data) and data.is_floating_point() and data.numel() >= _LARGE
            if not is_large or node.name in counted or node in model.updated.values():
                continue
            if max(data.shape) == data.numel():  # A bias or a norm's gain.
                continue
            readers = ", ".join(sorted({fx.base_name(user) or "the caller" for user in node.users}))
            name = model.buffers.get(node) or fx.module_of(next(iter(node.users))) or node.name
            reason = f"it is read by {readers}, which takes no quantized weight"
            found.append(StoredWeight(name, dtype_name(data.dtype), data.nbytes, reason))
    return found


def _record(weight: Weight) -> StoredWeight:
    matrix, remedy = weight.matrix, weight.remedy
    if weight.why_float or not weight.format:
        return StoredWeight(weight.name, dtype_name(matrix.dtype), matrix.nbytes, weight.why_float)
    return StoredWeight(
        weight.name,
        weight.format,
        stored_bytes(matrix, weight.bits) if weight.bits else 2 * matrix.numel(),
        smoothed=remedy is not None and bool((remedy.smoothing != 1).any()),
        float_channels=len(remedy.float_channels) if remedy else 0,
        static=any(layer.is_static for layer in weight.layers),
        widened=any(layer.is_widened for layer in weight.layers),
    )
