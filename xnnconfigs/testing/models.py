"""A case's model as a module that can be exported, and run again from its first state."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from xnnconfigs.compat.names import CUSTOM_OPS
from xnnconfigs.core.case import Inputs


class Wrapped(torch.nn.Module):
    """Gives any model the signature `forward(*inputs)`, with an optional step before it."""

    def __init__(self, model: Callable[..., Any], before: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.model = model
        self.before = before

    def forward(self, *inputs: torch.Tensor) -> Any:
        if self.before:
            inputs = self.before(*inputs)
        return self.model(*inputs)


def fresh(model: Callable[..., Any]) -> Wrapped:
    """A copy in eval mode. The definition of a custom op cannot be copied, and need not be."""
    kept = {id(definition): definition for definition in CUSTOM_OPS.values()}
    return copy.deepcopy(Wrapped(model), kept).eval()


def as_tuple(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
