"""Finds, at run time, how many of a cache's columns a mask leaves visible.

A mask that compares column numbers with positions gives the answer from its positions, and is
then computed for those columns alone. Any other mask is scanned, once for all layers.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import GraphEditor, fx
from xnnconfigs.configs.attention.masks import AND, NOT, PICKS

aten = torch.ops.aten
# For "columns OP positions": how many columns past the position itself are visible.
_REACH = {"le": 1, "lt": 0, "eq": 1}
_MIRRORED = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt", "eq": "eq"}
_NEGATED = {"ge": "lt", "gt": "le"}
# A weight this far below another in its row is 0 after softmax, whatever the scores.
_VISIBLE, _INVISIBLE = -1e7, -1e8
# XNNPACK plans its memory anew whenever a size grows, so the length grows in steps.
_STEP = 16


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


def _first_column(graph: GraphEditor, node: Any, capacity: int) -> int | None:
    """n, if the node is arange(n, n + capacity) along its last axis."""
    if not isinstance(node, Node) or not fx.dtype(node) or fx.shape(node)[-1:] != (capacity,):
        return None
    known = graph.value(node)
    if known is not None:
        start = known.flatten()[0].item()
        counts = not known.is_floating_point() and (known == torch.arange(capacity) + start).all()
        return int(start) if counts else None
    if fx.op(node) is aten.arange.default and fx.dtype(node) == torch.int64:
        return 0
    if fx.op(node) is aten.add.Tensor and type(node.args[1]) is int and not node.kwargs:
        first = _first_column(graph, node.args[0], capacity)
        return None if first is None else first + node.args[1]
    if fx.base_name(node) in ("unsqueeze", "reshape", "expand", "alias"):
        return _first_column(graph, node.args[0], capacity)
    return None


def _by_positions(
    graph: GraphEditor, mask: Node, capacity: int, negated: bool = False
) -> Node | None:
    name = fx.base_name(mask)
    if fx.dtype(mask) != torch.bool or fx.shape(mask)[-1:] != (capacity,):
        return None
    if name in ("unsqueeze", "expand", "reshape", "clone", "alias", *NOT):
        return _by_positions(graph, mask.all_input_nodes[0], capacity, negated != (name in NOT))
    if name in AND and not negated:
        counts = (_by_positions(graph, side, capacity) for side in mask.all_input_nodes)
        return next(filter(None, counts), None)
    if name not in _MIRRORED:
        return None
    for relation, (columns, positions) in ((name, mask.args), (_MIRRORED[name], mask.args[::-1])):
        reach = _REACH.get(_NEGATED.get(relation, "") if negated else relation)
        first = _first_column(graph, columns, capacity)
        if reach is None or first is None or not isinstance(positions, Node):
            continue
        if fx.dtype(positions) is None:
            positions = graph.call(aten.scalar_tensor.default, positions, dtype=torch.int64)
        if fx.dtype(positions) in (torch.int64, torch.int32):
            return graph.call(
                aten.add.Scalar, graph.call(aten.max.default, positions), reach - first
            )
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
    name, rank = fx.base_name(node), len(fx.shape(node))
    if (
        fx.dtype(node) == torch.int64
        and (first := _first_column(graph, node, capacity)) is not None
    ) and set(fx.shape(node)[:-1]) <= {1}:
        columns = graph.call(aten.arange.default, length)
        columns = graph.call(aten.add.Scalar, columns, first) if first else columns
        return graph.call(aten.reshape.default, columns, [*[1] * (rank - 1), -1])
    leading = name == "unsqueeze" and node.args[1] % rank != rank - 1  # type: ignore[operator]
    if leading or name in AND or (fx.is_pure(node) and torch.Tag.pointwise in fx.op(node).tags):
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: _cut(graph, n, length, capacity))
        return graph.call(fx.op(node), *args, **kwargs)
    return graph.call(aten.slice.Tensor, node, -1, 0, length)


def _as_comparison(graph: GraphEditor, mask: Node, capacity: int) -> Node | None:
    """Rows of a constant table, each one visible run, become limits picked the same way."""
    picks, node = [], mask
    while fx.base_name(node) in PICKS and _spares_last_axis(node):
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

    def compared(op: Any, limits: torch.Tensor) -> Node:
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
        whole_numbers = all(n is None or fx.dtype(n) != torch.bool for n in named["indices"])
        return whole_numbers and len(named["indices"]) < rank
    return "dim" not in named or named["dim"] not in (
        -1,
        rank - (fx.base_name(pick) != "unsqueeze"),
    )
