"""Masks that are rows of a constant causal or banded table."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx
from xnnconfigs.analysis.positions import INTEGERS, PICKS
from xnnconfigs.configs.attention.call import Mask

aten = torch.ops.aten
_TESTS = (aten.logical_not.default, aten.bitwise_not.default, aten.eq.Scalar, aten.ne.Scalar)


def as_comparison(graph: GraphEditor, mask: Mask, capacity: int) -> Mask:
    """Rows of a table, each one visible run, become limits that are picked the same way."""
    picks, tests, node = [], [], mask.node
    while True:
        if fx.op(node) in PICKS and _spares_last_axis(node):
            picks.append(node)
        elif fx.op(node) in _TESTS and len(node.all_input_nodes) == 1:
            tests.append(node)
        else:
            break
        node = node.all_input_nodes[0]
    table = graph.value(node)
    if table is None or table.shape[-1:] != (capacity,) or not picks:
        return mask
    for test in reversed(tests):
        table = fx.op(test)(table, *test.args[1:])
    assert table is not None
    visible, hidden = table, mask.hidden
    if table.dtype != torch.bool:
        visible, hidden = table == 0, table.min().item()
        if not hidden < 0 or not (visible | (table == hidden)).all():
            return mask
    columns = torch.arange(capacity)
    starts = visible.byte().argmax(-1, keepdim=True)
    ends = starts + visible.sum(-1, keepdim=True)
    if not torch.equal(visible, (columns >= starts) & (columns < ends)):
        return mask

    def picked(limits: torch.Tensor) -> Node:
        result = graph.constant(limits)
        for pick in reversed(picks):
            result = graph.call(fx.op(pick), result, *pick.args[1:], **pick.kwargs)
        return result

    def compared(op: Callable[..., torch.Tensor], limits: Node) -> Node:
        return graph.call(op, graph.call(aten.arange.default, capacity), limits)

    last, width = picked(ends), int((ends - starts).max())
    sides = [compared(aten.lt.Tensor, last)]
    if starts.any():
        sides.append(compared(aten.ge.Tensor, graph.call(aten.sub.Tensor, last, width)))
    if not torch.equal(starts, (ends - width).clamp(min=0)):
        sides.append(compared(aten.ge.Tensor, picked(starts)))
    shown = sides[0]
    for side in sides[1:]:
        shown = graph.call(aten.logical_and.default, shown, side)
    return replace(mask, node=shown, hidden=hidden)


def _spares_last_axis(pick: Node) -> bool:
    named, rank = fx.arguments(pick), len(fx.shape(pick.all_input_nodes[0]))
    if "indices" in named:
        whole_numbers = all(n is None or fx.dtype(n) in INTEGERS for n in named["indices"])
        return whole_numbers and len(named["indices"]) < rank
    last = rank if fx.op(pick) is aten.unsqueeze.default else rank - 1
    return named.get("dim") not in (-1, last)
