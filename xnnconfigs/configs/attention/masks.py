"""Reduces a mask to its least form, and turns it into a bias that softmax can take."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx, match
from xnnconfigs.configs.attention import positions
from xnnconfigs.configs.folding import fill_value

aten = torch.ops.aten
AND = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
NOT = (aten.bitwise_not.default, aten.logical_not.default)
_WHERE = (aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
_MASKED_FILL = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
_HIDDEN = 1e38  # Finite, so that a row with nothing visible gives no NaN.


@dataclass(frozen=True)
class Bias:
    """A mask as attention's kernels take it."""

    scores: Node | None = None  # It is added to the scores.
    rows: Node | None = None  # 1 for a row that sees something, else 0. Eager zeroes the latter.


def both_sides(mask: Node) -> list[Node]:
    """The operands of `a & b`, if both are boolean. `logical_and` also takes numbers."""
    sides = mask.all_input_nodes
    is_and = fx.op(mask) in AND and len(sides) == 2
    return sides if is_and and all(fx.dtype(side) == torch.bool for side in sides) else []


def negated(mask: Node) -> Node | None:
    """The operand of `~a`, if it is boolean."""
    is_not = fx.op(mask) in NOT and fx.dtype(mask.all_input_nodes[0]) == torch.bool
    return mask.all_input_nodes[0] if is_not else None


def lean(graph: GraphEditor, mask: Node | None) -> Node | None:
    """An equivalent mask without its broadcasts, boolean if it can be. None hides nothing."""
    if mask is None:
        return None
    return graph.once(("lean", mask), lambda: _lean(graph, fx.skip_copies(mask)))


def _lean(graph: GraphEditor, mask: Node) -> Node | None:
    known = _contents(graph, mask)
    if known is not None:
        hides_nothing = known.all() if known.dtype == torch.bool else not known.any()
        return None if hides_nothing else mask
    if fx.op(mask) is aten.expand.default:
        return lean(graph, mask.all_input_nodes[0])
    if sides := both_sides(mask):
        first, second = (lean(graph, side) for side in sides)
        if [first, second] == sides:
            return mask
        return graph.call(fx.op(mask), first, second) if first and second else first or second
    compared = match.call(mask, aten.ge.Scalar)
    if compared and compared["other"] == 0 and positions.counts_up(compared["self"]):
        return None
    if visible := _condition(graph, mask):
        return lean(graph, visible)
    return mask


def _condition(graph: GraphEditor, mask: Node) -> Node | None:
    """The boolean mask behind an additive one that holds only 0 and -inf."""
    if named := match.call(mask, *_WHERE):
        branches = [_number(graph, named[name]) for name in ("self", "other")]
        if branches == [0, -math.inf] and fx.dtype(named["condition"]) == torch.bool:
            return named["condition"]
    if named := match.call(mask, *_MASKED_FILL):
        branches = [_number(graph, named[name]) for name in ("self", "value")]
        if branches == [0, -math.inf]:
            return negated(named["mask"]) or graph.call(aten.logical_not.default, named["mask"])
    return None


def _contents(graph: GraphEditor, node: Node) -> torch.Tensor | None:
    known = graph.value(node)
    return fill_value(graph, node) if known is None else known


def _number(graph: GraphEditor, operand: object) -> object:
    if not isinstance(operand, Node):
        return operand
    known = _contents(graph, operand)
    if known is None or not known.numel() or known.min() != known.max():
        return None
    return known.max().item()


def causal_bias(graph: GraphEditor, q: Node, k: Node) -> Bias:
    def counted(size: int | Node | None) -> Node:
        if isinstance(size, int):
            return graph.once(size, lambda: graph.constant(torch.arange(float(size))))
        return graph.call(aten.arange.default, size, dtype=torch.float32)

    rows, columns = (counted(graph.size(x, -2)) for x in (q, k))
    ahead = graph.call(aten.sub.Tensor, graph.call(aten.unsqueeze.default, rows, 1), columns)
    return Bias(graph.call(aten.mul.Scalar, graph.call(aten.clamp.default, ahead, -1, 0), _HIDDEN))


def _as_numbers(graph: GraphEditor, mask: Node) -> Node:
    """A mask in float32. Comparisons with column numbers are faster inside the delegate."""
    call = graph.call
    if fx.dtype(mask) == torch.float32:
        return mask
    if sides := both_sides(mask):
        return call(aten.mul.Tensor, *(_as_numbers(graph, side) for side in sides))
    order = positions.order_of(mask)
    if order and any(map(positions.is_exact_in_float, (order.low, order.high))):
        low, high = _as_numbers(graph, order.low), _as_numbers(graph, order.high)
        margin = call(aten.add.Scalar, call(aten.sub.Tensor, high, low), int(order.or_equal))
        return call(aten.clamp.default, margin, 0, 1)
    return call(aten._to_copy.default, mask, dtype=torch.float32)


def bias_of(graph: GraphEditor, mask: Node | None) -> Bias:
    if mask is None:
        return Bias()
    call, is_bool, known = graph.call, fx.dtype(mask) == torch.bool, graph.value(mask)
    sees_something = positions.shows_first_column(graph, mask)
    if known is not None:
        shown = known if is_bool else known > -math.inf
        sees_something = bool(shown.any(-1).all())
    mask = _as_numbers(graph, mask)
    if is_bool:
        visible, scores = mask, call(aten.mul.Scalar, call(aten.sub.Scalar, mask, 1), _HIDDEN)
    else:  # The lowest finite number counts as visible, so it is halved to stay apart from -inf.
        lifted = call(aten.add.Scalar, call(aten.mul.Scalar, mask, 0.5), 2e38)
        visible, scores = call(aten.clamp.default, lifted, 0, 1), mask
    if sees_something:
        return Bias(scores)
    rows = call(aten.clamp.default, call(aten.sum.dim_IntList, visible, [-1], True), None, 1)
    if not is_bool:  # The floor is -inf under a row that sees something, and 0 under the others.
        blind = call(aten.rsub.Scalar, rows, 1)
        floor = call(aten.rsub.Scalar, call(aten.reciprocal.default, blind), 1)
        scores = call(aten.maximum.default, scores, floor)
    return Bias(scores, rows)


def zero_hidden_rows(graph: GraphEditor, result: Node, bias: Bias) -> Node:
    rows = bias.rows
    if rows is None:
        return result
    if fx.dtype(result) != fx.dtype(rows):
        rows = graph.call(aten._to_copy.default, rows, dtype=fx.dtype(result))
    return graph.call(aten.mul.Tensor, result, rows)
