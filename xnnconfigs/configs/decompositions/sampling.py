"""multinomial, for which the runtime has no kernel."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite

aten = torch.ops.aten


@rewrite(aten.multinomial.default, phase="decompose")
def multinomial(graph: GraphEditor, node: Node) -> Node | None:
    """Draws by a race of exponential waiting times, with the runtime's own random numbers.

    multinomial(p, n)  ->  topk(p / -log(rand), n).indices
    """
    call, (weights, count, replacement, _) = graph.call, fx.arguments(node).values()
    sizes = graph.sizes(weights)
    weights = graph.cast(weights, torch.float32)
    if replacement:
        weights, sizes = call(aten.unsqueeze.default, weights, -2), [*sizes[:-1], count, sizes[-1]]
    uniform = call(aten.clamp.default, call(aten.rand.default, sizes), 1e-30)
    waits = call(aten.clamp.default, call(aten.neg.default, call(aten.log.default, uniform)), 1e-10)
    speeds = call(aten.div.Tensor, weights, waits)
    if replacement:
        return call(aten.argmax.default, speeds, -1)
    return call(operator.getitem, call(aten.topk.default, speeds, count), 1)


# Cases.


@multinomial.cases
def _multinomial() -> Iterator[Case]:
    def certain(p: torch.Tensor) -> list[torch.Tensor]:
        return [p.multinomial(1), p.multinomial(3, replacement=True), p[0].multinomial(1)]

    yield Case(certain, torch.eye(4)[1:], may_stay=["rand", "topk"], delegates=None, traps=False)
