"""The limits that a mask puts on each row's columns, where it compares them with positions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.graph import Editor
from xnnconfigs.analysis.masks import Comparison, both_sides, comparison_of, either_side, negated
from xnnconfigs.analysis.positions import INTEGERS, LARGEST_OFFSET, SPREADS, first_column, shift_of

aten = torch.ops.aten


@dataclass(frozen=True)
class _Relation:
    """`columns OP position` shows the columns from `position + low` up to `position + high`."""

    low: int | None
    high: int | None  # The first that is hidden.

    def negated(self) -> "_Relation | None":
        return _Relation(self.high, self.low) if None in (self.low, self.high) else None

    def mirrored(self) -> "_Relation":
        low, high = (None if end is None else 1 - end for end in (self.high, self.low))
        return _Relation(low, high)


def _relation_of(comparison: Comparison) -> _Relation | None:
    if comparison.holds_if_greater:
        return None
    return _Relation(None if comparison.holds_if_less else 0, int(comparison.holds_if_equal))


@dataclass(frozen=True)
class Sum:
    """`columns * the column's number + sum(added) - sum(taken) + offset`."""

    added: tuple[Node, ...] = ()
    taken: tuple[Node, ...] = ()
    offset: int = 0
    columns: int = 0

    def __add__(self, other: "Sum") -> "Sum":
        added, taken = self.added + other.added, self.taken + other.taken
        return Sum(added, taken, self.offset + other.offset, self.columns + other.columns)

    def __neg__(self) -> "Sum":
        return Sum(self.taken, self.added, -self.offset, -self.columns)

    def without_offset(self, graph: Editor) -> Node:
        """As an int64 tensor."""
        terms = [_as_int64(graph, term) for term in self.added]
        terms += [graph.call(aten.neg.default, _as_int64(graph, term)) for term in self.taken]
        return reduce(lambda a, b: graph.call(aten.add.Tensor, a, b), terms)

    def each(self, graph: Editor) -> Node:
        return graph.call(aten.add.Scalar, self.without_offset(graph), self.offset)

    def extreme(self, graph: Editor, op: Callable[..., torch.Tensor]) -> Node:
        return graph.call(aten.add.Scalar, graph.call(op, self.without_offset(graph)), self.offset)


@dataclass
class Limits:
    """A row sees only columns at or after each of `lows`, and before each of `highs`."""

    lows: list[Sum] = field(default_factory=list)
    highs: list[Sum] = field(default_factory=list)
    are_exact: bool = True  # It sees all of those.

    def __and__(self, other: "Limits") -> "Limits":
        exact = self.are_exact and other.are_exact
        return Limits(self.lows + other.lows, self.highs + other.highs, exact)

    @property
    def window(self) -> int | None:
        """The most columns that a row can see, if two limits move together."""
        widths = [
            high.offset - low.offset
            for low in self.lows
            for high in self.highs
            if (low.added, low.taken) == (high.added, high.taken)
        ]
        return min(widths, default=None)


def limits_of(graph: Editor, mask: Node, capacity: int, is_negated: bool = False) -> Limits:
    unknown = Limits(are_exact=False)
    if fx.dtype(mask) != torch.bool or fx.shape(mask)[-1:] != (capacity,):
        return unknown
    if fx.op(mask) in SPREADS:
        inner = limits_of(graph, mask.all_input_nodes[0], capacity, is_negated)
        # Once rows are regrouped, these limits no longer line up with those of another mask.
        source = fx.shape(mask.all_input_nodes[0])
        lines_up = fx.shape(mask)[-len(source) :] == source or fx.op(mask) is aten.expand.default
        return inner if lines_up else inner & unknown
    if opposite := negated(mask):
        return limits_of(graph, opposite, capacity, not is_negated)
    if sides := either_side(mask) if is_negated else both_sides(mask):
        first, second = (limits_of(graph, side, capacity, is_negated) for side in sides)
        return first & second
    comparison = comparison_of(mask)
    relation = _relation_of(comparison) if comparison else None
    relation = relation.negated() if relation and is_negated else relation
    if not comparison or not relation:
        return unknown
    left, right = (_sum_of(graph, side, capacity) for side in (comparison.left, comparison.right))
    if not left or not right:
        return unknown
    difference = left + -right
    if abs(difference.columns) != 1 or not (difference.added or difference.taken):
        return unknown
    if difference.columns < 0:
        difference, relation = -difference, relation.mirrored()
    position = Sum(difference.taken, difference.added, -difference.offset)
    lows, highs = (
        [] if end is None else [position + Sum(offset=end)] for end in (relation.low, relation.high)
    )
    return Limits(lows, highs)


def _sum_of(graph: Editor, node: object, capacity: int) -> Sum | None:
    """None unless it is made of column numbers, and of integers that are one for a row."""
    if type(node) is int:
        return Sum(offset=node) if abs(node) < LARGEST_OFFSET else None
    if not isinstance(node, Node):
        return None
    if isinstance(node.meta["val"], torch.SymInt):
        return Sum((node,))
    if fx.dtype(node) not in INTEGERS:
        return None
    if (first := first_column(graph, node, capacity)) is not None:
        return Sum(offset=first, columns=1)
    node = fx.skip_copies(node)
    if parts := _parts(graph, node, capacity):
        return parts
    if fx.shape(node)[-1:] not in ((), (1,)):
        return None
    source = node.all_input_nodes[0] if fx.op(node) in SPREADS else None
    if not source:
        return Sum((node,))
    # `(at - 3)[:, None]` and `at[:, None]` should be seen to move together.
    shift = shift_of(source)
    spread = graph.call(fx.op(node), source.args[0] if shift else source, *node.args[1:])
    return Sum((spread,), offset=shift)


def _parts(graph: Editor, node: Node, capacity: int) -> Sum | None:
    """Of a sum or a difference."""
    named = match.call(node, aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
    if not named or named["alpha"] != 1:
        return None
    if fx.shape(node)[-1:] != (capacity,) and not shift_of(node):
        return None  # It is one position, and taking it apart would compute it again.
    first, second = (_sum_of(graph, named[name], capacity) for name in ("self", "other"))
    if not first or not second:
        return None
    return first + (second if fx.op(node) in (aten.add.Tensor, aten.add.Scalar) else -second)


def _as_int64(graph: Editor, term: Node) -> Node:
    if not fx.dtype(term):
        return graph.call(aten.scalar_tensor.default, term, dtype=torch.int64)
    if fx.dtype(term) == torch.int64:
        return term
    return graph.call(aten._to_copy.default, term, dtype=torch.int64)
