"""Reduces a mask to its least form."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx, match
from xnnconfigs.analysis.constants import fill_value
from xnnconfigs.configs.attention.call import Mask
from xnnconfigs.configs.attention.mask import positions

aten = torch.ops.aten
AND = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
OR = (aten.__or__.Tensor, aten.bitwise_or.Tensor, aten.logical_or.default)
NOT = (aten.bitwise_not.default, aten.logical_not.default)
_WHERE = (aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
_MASKED_FILL = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
CHOICES = (*_WHERE, *_MASKED_FILL)


@dataclass(frozen=True)
class Choice:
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


def both_sides(mask: Node) -> list[Node]:
    """The operands of `a & b`, if both are boolean. `logical_and` also takes numbers."""
    return _boolean_sides(mask) if fx.op(mask) in AND else []


def either_side(mask: Node) -> list[Node]:
    """The operands of `a | b`, if both are boolean."""
    return _boolean_sides(mask) if fx.op(mask) in OR else []


def _boolean_sides(mask: Node) -> list[Node]:
    sides = mask.all_input_nodes
    return sides if len(sides) == 2 and all(fx.dtype(side) == torch.bool for side in sides) else []


def negated(mask: Node) -> Node | None:
    """The operand of `~a`, if it is boolean."""
    is_not = fx.op(mask) in NOT and fx.dtype(mask.all_input_nodes[0]) == torch.bool
    return mask.all_input_nodes[0] if is_not else None


def unspread(term: Node) -> Node:
    """A term of the scores without the copies and broadcasts that broadcasting makes needless."""
    while term.all_input_nodes:
        source = term.all_input_nodes[0]
        is_whole = fx.op(term) is aten.slice.Tensor and fx.shape(source) == fx.shape(term)
        is_copy = is_whole or fx.skip_copies(term) is not term
        if not is_copy and fx.op(term) is not aten.expand.default:
            break
        term = source
    return term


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
        if number(graph, choice.shown) == 0 and choice.hidden < 0:
            return Mask(choice.condition(graph), choice.hidden)
    for factor, lowest in match.product(term):  # (1 - mask.float()) * lowest
        flipped, hidden = match.call(factor, aten.rsub.Scalar), number(graph, lowest)
        if not flipped or hidden is None or not -math.inf < hidden < 0:
            continue
        cast = match.call(flipped["self"], aten._to_copy.default)
        is_flip = flipped["other"] == flipped["alpha"] == 1
        if is_flip and cast and fx.dtype(cast["self"]) == torch.bool:
            return Mask(cast["self"], _rounded(hidden, term))
    source = term.all_input_nodes[0] if fx.op(term) is aten.unsqueeze.default else None
    if source and fx.shape(term) == (1, *fx.shape(source)):
        return _two_valued(graph, unspread(source))
    return None


def implied_by(graph: GraphEditor, term: Node) -> Mask | None:
    """Booleans that hide no more than an added term does, whatever else it holds."""
    term = unspread(term)
    if mask := _two_valued(graph, term):
        return mask
    for choice in choices(graph, term):
        if choice.hidden < 0:
            return Mask(choice.condition(graph), choice.hidden)
    for part, _ in match.sum(term):
        if isinstance(part, Node) and fx.dtype(part) and (mask := implied_by(graph, part)):
            return mask
    return None


def choices(graph: GraphEditor, node: Node) -> Iterator[Choice]:
    """Each way to read a where or masked_fill as a choice between something and a number."""
    if named := match.call(node, *_WHERE):
        test, first, second = named["condition"], named["self"], named["other"]
    elif named := match.call(node, *_MASKED_FILL):
        test, first, second = named["mask"], named["value"], named["self"]
    else:
        return
    for is_negated, (shown, other) in enumerate(match.either_way(first, second)):
        hidden = number(graph, other)
        if fx.dtype(test) == torch.bool and hidden is not None and hidden < math.inf:
            yield Choice(test, bool(is_negated), shown, _rounded(hidden, node))


def _rounded(value: float, like: Node) -> float:
    return torch.tensor(value, dtype=torch.float64).to(fx.dtype(like)).item()


def lean(graph: GraphEditor, mask: Node | None) -> Node | None:
    """An equivalent mask without its broadcasts, boolean if it can be. None hides nothing."""
    if mask is None:
        return None
    return graph.once(("lean", mask), lambda: _lean(graph, unspread(mask)))


def _lean(graph: GraphEditor, mask: Node) -> Node | None:
    known = _contents(graph, mask)
    if known is not None:
        hides_nothing = known.all() if known.dtype == torch.bool else not known.any()
        return None if hides_nothing else mask
    if sides := both_sides(mask):
        first, second = (lean(graph, side) for side in sides)
        if [first, second] == sides:
            return mask
        return graph.call(fx.op(mask), first, second) if first and second else first or second
    compared = match.call(mask, aten.ge.Scalar)
    if compared and compared["other"] == 0 and positions.counts_up(compared["self"]):
        return None
    return mask


def _contents(graph: GraphEditor, node: Node) -> torch.Tensor | None:
    known = graph.value(node)
    return fill_value(graph, node) if known is None else known


def number(graph: GraphEditor, operand: object) -> float | None:
    """The one number that an operand holds throughout, if it does."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, int | float) else None
    known = _contents(graph, operand)
    if known is None or not known.numel() or known.is_complex() or known.min() != known.max():
        return None
    return known.max().item()
