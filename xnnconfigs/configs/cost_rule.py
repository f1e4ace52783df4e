"""Delegates that cost more than they save."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, Refusal, fx, policy

_LARGE = 2**14  # Elements.


@policy(scope="delegate")
def cost_rule(nodes: Sequence[Node], verdict: Refusal | None) -> Refusal | None:
    """Refuses a delegate that would only move data.

    Views and slices join a delegate only next to its arithmetic, since on the fallback kernels they
    are free or one memcpy. A large transpose is the exception, because its fallback kernel moves
    one element at a time.
    """
    if verdict or not all(map(fx.moves_data, nodes)) or any(map(_is_large_transpose, nodes)):
        return verdict
    return Refusal("it only moves data, and borders on no delegated arithmetic", Cause.COST)


def _is_large_transpose(node: Node) -> bool:
    if fx.op(node) is not torch.ops.aten.permute_copy.default:
        return False
    return math.prod(size for size in fx.shape(node) if isinstance(size, int)) >= _LARGE


# Cases.


@cost_rule.cases
def _cost_rule() -> Iterator[Case]:
    yield Case(lambda x: x.cumsum(0).view(-1)[2:].cumsum(0), randn(3, 4), refused=Cause.COST)
    yield Case(lambda x: x.mT.contiguous(), randn(127, 128), refused=Cause.COST)
