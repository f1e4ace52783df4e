"""Reduces a mask to its least form."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx, match
from xnnconfigs.analysis import positions
from xnnconfigs.analysis.constants import scalar, stored_or_filled
from xnnconfigs.analysis.masks import before_broadcast, both_sides, negated, where_of
from xnnconfigs.configs.attention.call import Mask

aten = torch.ops.aten


@dataclass(frozen=True)
class MaskChoice:
    """`where(test, shown, hidden)`, or the same with the test negated."""

    test: Node
    is_negated: bool
    shown: Node | float
    hidden: float

    def condition(self, graph: GraphEditor) -> Node:
        """True where it gives `shown`."""
        if not self.is_negated:
            return self.test
        return negated(self.test) or graph.call(aten.logical_not.default, self.test)


def of(graph: GraphEditor, term: Node | None) -> list[Mask]:
    """What a mask or an added term stands for, boolean if it can be. Empty if it hides nothing."""
    least = lean(graph, term)
    if least is None:
        return []
    mask = _two_valued(graph, least) or Mask(least)
    shown = lean(graph, mask.node)
    return [Mask(shown, mask.hidden)] if shown else []


def _two_valued(graph: GraphEditor, term: Node) -> Mask | None:
    """The booleans behind a term that holds only 0 and one number below it."""
    if not term.meta["val"].is_floating_point():
        return None
    for choice in choices(graph, term):
        if scalar(graph, choice.shown) == 0 and choice.hidden < 0:
            return Mask(choice.condition(graph), choice.hidden)
    for factor, lowest in match.product(term):  # (1 - mask.float()) * lowest
        flipped, hidden = match.call(factor, aten.rsub.Scalar), scalar(graph, lowest)
        if not flipped or hidden is None or not -math.inf < hidden < 0:
            continue
        cast = match.call(flipped["self"], aten._to_copy.default)
        is_flip = flipped["other"] == flipped["alpha"] == 1
        if is_flip and cast and fx.dtype(cast["self"]) == torch.bool:
            return Mask(cast["self"], _rounded(hidden, term))
    source = term.all_input_nodes[0] if fx.op(term) is aten.unsqueeze.default else None
    if source and fx.shape(term) == (1, *fx.shape(source)):
        return _two_valued(graph, before_broadcast(source))
    return None


def implied_by(graph: GraphEditor, term: Node) -> Mask | None:
    """Booleans that hide no more than an added term does, whatever else it holds."""
    term = before_broadcast(term)
    if mask := _two_valued(graph, term):
        return mask
    for choice in choices(graph, term):
        if choice.hidden < 0:
            return Mask(choice.condition(graph), choice.hidden)
    for part, _ in match.sum(term):
        if isinstance(part, Node) and fx.dtype(part) and (mask := implied_by(graph, part)):
            return mask
    return None


def choices(graph: GraphEditor, node: Node) -> Iterator[MaskChoice]:
    """Each way to read a where or masked_fill as a choice between something and a number."""
    where = where_of(node)
    if not where or fx.dtype(where.condition) != torch.bool:
        return
    for is_negated, (shown, other) in enumerate(match.either_way(where.if_true, where.if_false)):
        hidden = scalar(graph, other)
        if hidden is not None and hidden < math.inf:
            yield MaskChoice(where.condition, bool(is_negated), shown, _rounded(hidden, node))


def _rounded(value: float, like: Node) -> float:
    return torch.tensor(value, dtype=torch.float64).to(fx.dtype(like)).item()


def lean(graph: GraphEditor, mask: Node | None) -> Node | None:
    """An equivalent mask without its broadcasts, boolean if it can be. None hides nothing."""
    if mask is None:
        return None
    return graph.once(("lean", mask), lambda: _lean(graph, before_broadcast(mask)))


def _lean(graph: GraphEditor, mask: Node) -> Node | None:
    known = stored_or_filled(graph, mask)
    if known is not None:
        hides_nothing = known.all() if known.dtype == torch.bool else not known.any()
        return None if hides_nothing else mask
    if sides := both_sides(mask):
        first, second = (lean(graph, side) for side in sides)
        if [first, second] == sides:
            return mask
        return graph.call(fx.op(mask), first, second) if first and second else first or second
    compared = match.call(mask, aten.ge.Scalar, aten.ge.Tensor)
    if compared and compared["other"] == 0 and positions.counts_up(compared["self"]):
        return None
    return mask
