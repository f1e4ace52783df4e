"""A batch norm, as a change of the weights of the convolution before it."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.core.refusal import Refusal

BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default


@dataclass(frozen=True)
class Folded:
    weight: torch.Tensor
    bias: torch.Tensor


def folded_norm(facts: Facts, norm: Node) -> Folded | Refusal:
    """The norm's input must be a convolution."""
    source, gain, shift, mean, variance, _, eps = fx.arguments(norm).values()
    found, dtype = convolution_of(source), fx.tensors(source)[0].dtype
    assert found
    operands = [found.weight, found.bias, gain, shift, mean, variance]
    values = [facts.value(operand) for operand in operands]
    obstacles = {
        "the convolution's result is read elsewhere too": len(source.users) > 1,
        "the convolution's weight is read elsewhere too": len(found.weight.users) > 1,
        "a weight or a statistic is no constant": any(
            operand and value is None for operand, value in zip(operands, values, strict=True)
        ),
        "the convolution has no batch axis": len(fx.shape(source)) != len(fx.shape(found.weight)),
        "its statistics are read": any(user.users and user.args[1] != 0 for user in norm.users),
    }
    if obstacle := next((reason for reason, applies in obstacles.items() if applies), None):
        return Refusal(f"not folded into its convolution: {obstacle}")
    weight, bias, gain, shift, mean, variance = (
        torch.tensor(absent) if value is None else value.float()
        for value, absent in zip(values, (math.nan, 0.0, 1.0, 0.0, 0.0, 1.0), strict=True)
    )
    gain = gain * (variance + eps).rsqrt()
    weight = found.by_output(found.by_output(weight) * gain.view(-1, *[1] * (weight.dim() - 1)))
    folded = Folded(weight.to(dtype), ((bias - mean) * gain + shift).to(dtype))
    if not (folded.weight.isfinite().all() and folded.bias.isfinite().all()):
        return Refusal("not folded into its convolution: the weights would overflow")
    return folded
