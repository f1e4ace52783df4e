"""Delegates that cost more than they save."""

from collections.abc import Iterator, Sequence

from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, Refusal, fx, policy


@policy(scope="delegate")
def cost_rule(nodes: Sequence[Node], verdict: Refusal | None) -> Refusal | None:
    """No delegate only moves data.

    Views and slices join one only next to its arithmetic: outside, they are free or one memcpy.
    """
    if verdict or not all(map(fx.moves_data, nodes)):
        return verdict
    return Refusal("it only moves data, and borders on no delegated arithmetic", Cause.COST)


# Cases.


@cost_rule.cases
def _cost_rule() -> Iterator[Case]:
    yield Case(lambda x: x.cumsum(0).view(-1)[2:].cumsum(0), randn(3, 4), refused=Cause.COST)
