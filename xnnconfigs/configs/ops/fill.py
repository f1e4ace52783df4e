"""Tensors that are filled with one number."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import randn

from xnnconfigs import Builder, Case, Value, fx, lowering
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten


@lowering(aten.scalar_tensor.default, aten.full.default, aten.full_like.default, keeps_half=True)
def fill(b: Builder, *args: Any, dtype: torch.dtype | None = None, **layout: object) -> Value:
    """Lowers `scalar_tensor`, full and full_like, unless the number is a dynamic size."""
    like = () if b.op is aten.scalar_tensor.default else args[0]
    number = args[-1]
    b.fixed(number, "value")
    if isinstance(like, Value) and any(map(fx.is_dynamic, like.shape)):
        return b.full_like(like, number)
    return b.expand(b.constant(number), like.shape if isinstance(like, Value) else like)


# Cases.


@fill.cases
def _fill() -> Iterator[Case]:
    rows = varying((3, 4), (9, 4), (1, 4), from_zero=True)
    yield Case(lambda x: x + torch.full_like(x, 0.5), extreme=True, **rows)
    yield Case(lambda x: x * torch.full((128, 128), 2.0), randn(128, 128))
    yield Case(lambda x: x * torch.scalar_tensor(x.shape[0]), refused="run time", **rows)
