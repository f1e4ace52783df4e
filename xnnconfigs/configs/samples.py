"""Inputs and small functions that the built-in configs' cases share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn
from torch.export import Dim

from xnnconfigs import Case

values_only = partial(Case, may_stay=None, delegates=None, traps=False)
"""A case for ops that end up on the fallback kernels, in whole or in part."""


class Net(nn.Module):
    """Runs `function(self, *inputs)`. Each keyword becomes a submodule or a buffer."""

    def __init__(self, function: Callable[..., object], **parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Buffer(part))

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self, *inputs)


def varying(*shapes: Sequence[int], from_zero: bool = False) -> dict[str, Any]:
    """A random input of each shape. An axis on which they differ is dynamic, over that range."""
    first, *more = map(randn, shapes)
    axes = {at: n for at, n in enumerate(zip(*shapes, strict=True)) if min(n) < max(n)}
    least = {at: None if from_zero else min(n) for at, n in axes.items()}
    dynamic = {at: Dim(f"axis{at}", min=least[at], max=max(n)) for at, n in axes.items()}
    return {"inputs": first, "more": more, "dynamic": dynamic}


def batch_and_length(*rest: int, from_zero: bool = False) -> dict[str, Any]:
    return varying((2, 3, *rest), (4, 9, *rest), (1, 1, *rest), from_zero=from_zero)


def between_arithmetic(move: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """No delegate only moves data."""
    return lambda x: move(x * 2) * 3


def causal_attention(q: Tensor, keys: Tensor, values: Tensor, at: Tensor) -> Tensor:
    mask = torch.arange(keys.shape[2]) <= at[:, None]
    return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


def rotary(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE as Llama has it, for [batch, tokens, heads, 8]."""
    x = x.transpose(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def with_cache(function: Callable[..., object], make: Callable[..., Tensor], *shape: int) -> Net:
    return Net(function, keys=make(shape), values=make(shape))


def linear_on_grid(most: int) -> tuple[nn.Linear, torch.Tensor]:
    layer = nn.Linear(64, 8)
    layer.weight.data = (randn(8, 64) * 2).round().clamp(-7, 7) / 64
    layer.weight.data[:, 2::32] = most / 64
    x = (randn(16, 64) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    return layer, x
