"""Sums, means and softmax over any axes."""

from collections.abc import Iterator, Sequence

import torch
from torch import randn
from torch.export import Dim

from xnnconfigs import Builder, Case, Value, lowering

aten = torch.ops.aten


@lowering(aten.sum.dim_IntList, aten.mean.dim, aten.mean.default)
def reduce(
    b: Builder,
    x: Value,
    dims: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    """sum and mean over any axes, fixed or dynamic, accumulated in float32."""
    combine = b.sum if b.op is aten.sum.dim_IntList else b.mean
    return combine(b.cast(x, dtype or x.dtype), dims or range(x.ndim), keepdim)


@lowering(aten._softmax.default)
def softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Value:
    """softmax over any axis, which may be empty."""
    return b.softmax(x, dim)


# Cases.


@reduce.cases
def _reduce() -> Iterator[Case]:
    def several(x: torch.Tensor) -> list[torch.Tensor]:
        axes = (0, 1, -1, (0, 2), (1, 2))
        return [x.sum(), x.mean(), *(f(x, a) for a in axes for f in (torch.sum, torch.mean))]

    sizes = {0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=9)}
    yield Case(several, randn(2, 3, 4, 5))
    yield Case(several, randn(2, 3, 5), more=[randn(4, 9, 5), randn(1, 1, 5)], dynamic=sizes)
    yield Case(lambda x: x.sum(-1).floor(), (randn(64, 41) > 0).float(), traps=False)


@softmax.cases
def _softmax() -> Iterator[Case]:
    yield Case(lambda x: [x.softmax(dim) for dim in range(4)], randn(2, 3, 4, 5), extreme=True)
