"""Linear layers and matmuls."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn

from xnnconfigs import Builder, Case, Value, lowering

aten = torch.ops.aten


@lowering(aten.linear.default, aten.addmm.default, keeps_half=True)
def linear(b: Builder, *operands: Any, beta: float = 1, alpha: float = 1) -> Value:
    """Lowers linear and addmm, with constant or computed weights."""
    if b.op is aten.linear.default:
        return b.linear(*operands)
    bias, x, weight = operands
    if alpha == beta == 1:
        return b.linear(x, b.transpose(weight, 0, 1), bias)
    product = x @ weight * alpha
    if beta == 0:  # The bias is then ignored, NaN included.
        return product
    return product + bias * beta


@lowering(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """Lowers matmul, mm and bmm, with broadcasting. Any axis may be empty."""
    return x @ y


# Cases.


@linear.cases
def _linear() -> Iterator[Case]:
    yield Case(nn.Linear(5, 7), randn(2, 3, 4, 5), nodes={"FullyConnected": 1})
    yield Case(nn.Linear(5, 7), randn(5), traps=False)
    yield Case(F.linear, (randn(3, 5), randn(7, 5), randn(7)))
    yield Case(
        lambda x, w, c: c.addmm(x, w, beta=0.5, alpha=2), (randn(3, 5), randn(5, 7), randn(7))
    )


@matmul.cases
def _matmul() -> Iterator[Case]:
    yield Case(lambda x: x @ x.mT, randn(2, 3, 4, 5), nodes={"StaticTranspose": 0})
    yield Case(lambda x: x.permute(1, 2, 0) @ x.permute(1, 2, 0), randn(4, 4, 4), traps=False)
    yield Case(torch.matmul, (randn(2, 1, 4, 5), randn(3, 5, 2)))
    yield Case(lambda x, y: (x.T @ x) @ y, (randn(3, 5), randn(5)))
