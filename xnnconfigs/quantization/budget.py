"""`max_size=`: spends what 4 bits leave over on 8 bits, for the weights that gain most by byte."""

from collections.abc import Mapping

import torch
from rich.filesize import decimal

from xnnconfigs.core.errors import InputError
from xnnconfigs.quantization.plan import Kind, Plan, Weight
from xnnconfigs.quantization.rounding import stored_bytes

# The program's own share of a file, fitted to decoders, encoders and CNNs.
_FILE_BYTES, _NODE_BYTES, _CACHE_HEAD_BYTES = 3000, 450, 5000
SPARE = 0.005
"""The share of `max_size` that is not spent, since a file that is too large is lowered again."""


def estimated_size(plan: Plan, shares_tied_weights: bool) -> int:
    """The file's size with the formats that the weights now have."""
    size = _FILE_BYTES + plan.reserved_bytes
    size += sum(_weight_bytes(weight, weight.bits, shares_tied_weights) for weight in plan.weights)
    for method in plan.methods:
        model, counted = method.float_model, plan.constants_of(method)
        for node, data in model.stored.items():
            if not isinstance(data, torch.Tensor) or node.name in counted:
                continue
            is_state = node in model.updated.values()
            if is_state and data.dim() == 4:
                size += _CACHE_HEAD_BYTES * data.shape[0] * min(data.shape[1:3])
            if not is_state or data.any():
                size += data.nbytes
        size += _NODE_BYTES * len(model.graph.nodes)
    return size


def _weight_bytes(weight: Weight, bits: int | None, shares_tied_weights: bool) -> int:
    matrix = weight.matrix
    is_tied = weight.has(Kind.EMBEDDING) and weight.has(Kind.LINEAR)
    if bits is None:
        size = matrix.numel() * (2 if weight.format else matrix.element_size())
        return size * 2 if is_tied and (weight.format or not shares_tied_weights) else size
    size = stored_bytes(matrix, bits)
    if is_tied:  # Small parts are not shared.
        size += 4 * len(matrix) if shares_tied_weights and size > 2**17 else size
    if weight.remedy:
        size += len(weight.remedy.float_channels) * (4 * len(matrix) + matrix.shape[1])
        size += 4 * matrix.shape[1] * (weight.layers[0].smoothing_target is None)
    return size


def require_fit(plan: Plan, max_size: int, shares_tied_weights: bool) -> None:
    """Asked before the long work. It counts the weights alone, so it refuses nothing that fits."""
    least = sum(_weight_bytes(weight, weight.bits, shares_tied_weights) for weight in plan.weights)
    if least > max_size:
        raise InputError(
            f"max_size is {decimal(max_size)}, and with these settings the weights alone take "
            f"{decimal(least)}."
        )


def upgrades(losses: Mapping[Weight, float], left: int, shares_tied_weights: bool) -> list[Weight]:
    """The weights to give 8 bits, for at most `left` bytes."""
    costs = {
        weight: _weight_bytes(weight, 8, shares_tied_weights)
        - _weight_bytes(weight, 4, shares_tied_weights)
        for weight in losses
        if weight.bits == 4 and not weight.is_named
    }
    chosen = []
    for weight in sorted(costs, key=lambda w: -losses[w] / max(costs[w], 1)):
        if costs[weight] <= left:
            left -= costs[weight]
            chosen.append(weight)
    return chosen
