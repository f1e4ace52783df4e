"""Reads boolean logic, comparisons, and the choices that `where` and `masked_fill` make."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx, match

aten = torch.ops.aten
AND = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
OR = (aten.__or__.Tensor, aten.bitwise_or.Tensor, aten.logical_or.default)
NOT = (aten.bitwise_not.default, aten.logical_not.default)
_WHERE = (aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
_MASKED_FILL = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
CHOICES = (*_WHERE, *_MASKED_FILL)
_COMPARISONS = {
    getattr(getattr(aten, name), overload): name
    for name in ("lt", "le", "gt", "ge", "eq", "ne")
    for overload in ("Tensor", "Scalar")
}


@dataclass(frozen=True)
class Where:
    """`where(condition, if_true, if_false)`."""

    condition: Node
    if_true: Node | float
    if_false: Node | float


def where_of(node: Node) -> Where | None:
    if named := match.call(node, *_WHERE):
        return Where(named["condition"], named["self"], named["other"])
    named = match.call(node, *_MASKED_FILL)
    return Where(named["mask"], named["value"], named["self"]) if named else None


@dataclass(frozen=True)
class Comparison:
    """`left < right` and its like. `>` and `>=` are given with their sides swapped."""

    left: Node | float
    right: Node | float
    holds_if_less: bool
    holds_if_equal: bool
    holds_if_greater: bool

    @property
    def is_order(self) -> bool:
        """Whether it is `<` or `<=`."""
        return self.holds_if_less and not self.holds_if_greater


def comparison_of(node: Node) -> Comparison | None:
    name = _COMPARISONS.get(fx.op(node))
    if not name:
        return None
    left, right = fx.arguments(node).values()
    if name in ("gt", "ge"):
        left, right = right, left
    return Comparison(left, right, name != "eq", name in ("le", "ge", "eq"), name == "ne")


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


def before_broadcast(term: Node) -> Node:
    """An operand without the copies and expands that broadcasting makes needless."""
    while fx.op(term := fx.skip_copies(term)) is aten.expand.default:
        term = term.all_input_nodes[0]
    return term


@dataclass(frozen=True)
class MaskIndex:
    """`x[:, mask]`, where the mask's first axis is `dim`."""

    mask: Node
    dim: int

    @property
    def rank(self) -> int:
        return len(fx.shape(self.mask))


def mask_index_of(indices: Sequence[Node | None]) -> MaskIndex | None:
    """Reads the indices of `index` or `index_put`, if they are one boolean mask."""
    given = [MaskIndex(index, dim) for dim, index in enumerate(indices) if index is not None]
    is_one_mask = len(given) == 1 and fx.dtype(given[0].mask) == torch.bool and given[0].rank
    return given[0] if is_one_mask else None
