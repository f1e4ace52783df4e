"""Finds, at run time, how many of a cache's columns a mask leaves visible.

A mask that compares column numbers with positions gives the answer from its positions, and is
then computed for those columns alone. Any other mask is scanned, once for all layers.
"""

from collections.abc import Callable

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import GraphEditor, fx, match
from xnnconfigs.configs.attention.masks import AND, both_sides, negated
from xnnconfigs.configs.attention.positions import PICKS, SPREADS

aten = torch.ops.aten
_RELATIONS = {
    getattr(packet, overload): packet
    for packet in (aten.le, aten.lt, aten.ge, aten.gt, aten.eq)
    for overload in ("Tensor", "Scalar")
}
# For "columns OP positions": how many columns past the position itself are visible.
_REACH = {aten.le: 1, aten.lt: 0, aten.eq: 1}
_REACH_OF_NEGATION = {aten.gt: 1, aten.ge: 0}
_MIRRORED = {
    aten.ge: aten.le,
    aten.gt: aten.lt,
    aten.le: aten.ge,
    aten.lt: aten.gt,
    aten.eq: aten.eq,
}
# A weight this far below another in its row is 0 after softmax, whatever the scores.
_VISIBLE, _INVISIBLE = -1e7, -1e8
# XNNPACK plans its memory anew whenever a size grows, so the length grows in steps.
_STEP = 16
_WHOLE = (torch.int64, torch.int32)


def shortened(graph: GraphEditor, mask: Node, capacity: int) -> tuple[Node, Node]:
    """The number of columns to keep, and the mask cut down to them."""

    def make() -> tuple[Node, Node]:
        plain = _as_comparison(graph, mask, capacity) or mask
        count = _by_positions(graph, plain, capacity) or _by_scan(graph, plain, capacity)
        count = graph.call(
            aten.bitwise_and.Scalar, graph.call(aten.add.Scalar, count, _STEP - 1), -_STEP
        )
        length = graph.call(aten.item.default, graph.call(aten.clamp.default, count, 1, capacity))
        graph.promise(length, 1, capacity)
        return length, _cut(graph, plain, length, capacity)

    return graph.once(("shortened", mask), make)


def _columns(graph: GraphEditor, capacity: int) -> Node:
    return graph.call(aten.arange.default, capacity)


def _first_column(graph: GraphEditor, node: object, capacity: int) -> int | None:
    """n, if the node is arange(n, n + capacity) along its last axis."""
    if not isinstance(node, Node) or fx.dtype(node) not in _WHOLE:
        return None
    if fx.shape(node)[-1:] != (capacity,):
        return None
    known = graph.value(node)
    if known is not None:
        start = int(known.flatten()[0])
        return start if (known == torch.arange(capacity) + start).all() else None
    if fx.op(node) is aten.arange.default:
        return 0
    for term, shift in match.sum(node):
        first = _first_column(graph, term, capacity)
        if first is not None and type(shift) is int and abs(first + shift) < 2**30:
            return first + shift
    if fx.op(node) in (*SPREADS, aten.alias.default):
        return _first_column(graph, node.args[0], capacity)
    return None


def _by_positions(
    graph: GraphEditor, mask: Node, capacity: int, is_negated: bool = False
) -> Node | None:
    """The number of visible columns, if a comparison with column numbers bounds it."""
    if fx.dtype(mask) != torch.bool or fx.shape(mask)[-1:] != (capacity,):
        return None
    if fx.op(mask) in (*SPREADS, aten.clone.default, aten.alias.default):
        return _by_positions(graph, mask.all_input_nodes[0], capacity, is_negated)
    if opposite := negated(mask):
        return _by_positions(graph, opposite, capacity, not is_negated)
    if both_sides(mask) and not is_negated:
        counts = (_by_positions(graph, side, capacity) for side in both_sides(mask))
        return next(filter(None, counts), None)
    if fx.op(mask) not in _RELATIONS:
        return None
    relation, (left, right) = _RELATIONS[fx.op(mask)], mask.args
    reaches = _REACH_OF_NEGATION if is_negated else _REACH
    for packet, columns, limits in ((relation, left, right), (_MIRRORED[relation], right, left)):
        first = _first_column(graph, columns, capacity)
        if packet not in reaches or first is None or not isinstance(limits, Node):
            continue
        if isinstance(limits.meta["val"], torch.SymInt):
            limits = graph.call(aten.scalar_tensor.default, limits, dtype=torch.int64)
        if fx.dtype(limits) in _WHOLE:
            last = graph.call(aten.max.default, limits)
            return graph.call(aten.add.Scalar, last, reaches[packet] - first)
    return None


def _by_scan(graph: GraphEditor, mask: Node, capacity: int) -> Node:
    call, visible, is_bool = graph.call, mask, fx.dtype(mask) == torch.bool
    if not is_bool:  # NaN counts as visible, so that it comes through.
        visible = call(aten.logical_not.default, call(aten.lt.Scalar, mask, _INVISIBLE))
    if rows := list(range(len(fx.shape(mask)) - 1)):
        visible = call(aten.any.dims, visible, rows)
    if not is_bool:  # A row with only very low entries spreads its weight over all columns.
        anchored = call(aten.any.dim, call(aten.gt.Scalar, mask, _VISIBLE), -1)
        adrift = call(aten.any.default, call(aten.logical_not.default, anchored))
        visible = call(aten.logical_or.default, visible, adrift)
    last = call(aten.max.default, call(aten.mul.Tensor, _columns(graph, capacity), visible))
    return call(aten.add.Scalar, last, 1)


def _cut(graph: GraphEditor, node: Node, length: Node, capacity: int) -> Node:
    """The first columns of a node, computed from the first columns of its operands."""
    if not fx.dtype(node) or fx.shape(node)[-1:] != (capacity,):
        return node
    rank, first = len(fx.shape(node)), _first_column(graph, node, capacity)
    if first is not None and fx.dtype(node) == torch.int64 and set(fx.shape(node)[:-1]) <= {1}:
        columns = graph.call(aten.arange.default, length)
        if first:
            columns = graph.call(aten.add.Scalar, columns, first)
        return graph.call(aten.reshape.default, columns, [*[1] * (rank - 1), -1])
    raised = match.call(node, aten.unsqueeze.default)
    pointwise = fx.is_pure(node) and torch.Tag.pointwise in fx.op(node).tags
    if pointwise or fx.op(node) in AND or (raised and raised["dim"] % rank != rank - 1):
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: _cut(graph, n, length, capacity))
        return graph.call(fx.op(node), *args, **kwargs)
    return graph.call(aten.slice.Tensor, node, -1, 0, length)


def _as_comparison(graph: GraphEditor, mask: Node, capacity: int) -> Node | None:
    """Rows of a constant table, each one visible run, become limits picked the same way."""
    picks, node = [], mask
    while fx.op(node) in PICKS and _spares_last_axis(node):
        picks.append(node)
        node = node.all_input_nodes[0]
    table = graph.value(node)
    if table is None or table.shape[-1:] != (capacity,) or not picks:
        return None
    visible = table if table.dtype == torch.bool else table == 0
    if table.dtype != torch.bool and not (visible | table.isneginf()).all():
        return None
    starts = visible.byte().argmax(-1, keepdim=True)
    ends = starts + visible.sum(-1, keepdim=True)
    if not torch.equal(
        visible, (torch.arange(capacity) >= starts) & (torch.arange(capacity) < ends)
    ):
        return None

    def compared(op: Callable[..., torch.Tensor], limits: torch.Tensor) -> Node:
        picked = graph.constant(limits)
        for pick in reversed(picks):
            picked = graph.call(fx.op(pick), picked, *pick.args[1:], **pick.kwargs)
        return graph.call(op, _columns(graph, capacity), picked)

    below = compared(aten.lt.Tensor, ends)
    if not starts.any():
        return below
    return graph.call(aten.logical_and.default, below, compared(aten.ge.Tensor, starts))


def _spares_last_axis(pick: Node) -> bool:
    named, rank = fx.arguments(pick), len(fx.shape(pick.all_input_nodes[0]))
    if "indices" in named:
        whole_numbers = all(n is None or fx.dtype(n) in _WHOLE for n in named["indices"])
        return whole_numbers and len(named["indices"]) < rank
    last = rank if fx.op(pick) is aten.unsqueeze.default else rank - 1
    return named.get("dim") not in (-1, last)
