"""What can be proven about the whole numbers that a mask compares."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx, match

aten = torch.ops.aten
PICKS = (
    *(aten.slice.Tensor, aten.narrow.default, aten.select.int, aten.index.Tensor),
    *(aten.index_select.default, aten.unsqueeze.default, aten.clone.default, aten.alias.default),
)
SPREADS = (aten.unsqueeze.default, aten.reshape.default, aten.expand.default)
_EXACT = 2**22


@dataclass(frozen=True)
class Order:
    """`low < high`, or `low <= high`."""

    low: Node
    high: Node
    or_equal: bool


def order_of(mask: Node) -> Order | None:
    """For a comparison of two int64 tensors."""
    sides = mask.all_input_nodes
    if len(sides) != 2 or any(fx.dtype(side) != torch.int64 for side in sides):
        return None
    op, (first, second) = fx.op(mask), sides
    if op in (aten.le.Tensor, aten.lt.Tensor):
        return Order(first, second, op is aten.le.Tensor)
    if op in (aten.ge.Tensor, aten.gt.Tensor):
        return Order(second, first, op is aten.ge.Tensor)
    return None


def counts_up(node: Node, room: int = _EXACT) -> bool:
    """Whether a tensor is arange(n), perhaps reshaped, or moved up by less than `room`."""
    if fx.dtype(node) != torch.int64:
        return False
    for term, shift in match.sum(node):
        if type(shift) is int:
            return 0 <= shift < room and counts_up(term, room - shift)
    if fx.op(node) in SPREADS:
        return counts_up(node.all_input_nodes[0], room)
    return fx.op(node) is aten.arange.default


def is_exact_in_float(node: Node) -> bool:
    most = [fx.size_range(node, size)[1] for size in fx.shape(node)]
    bounded = [size for size in most if size is not None]
    return counts_up(node) and bounded == most and math.prod(bounded) < _EXACT


def shows_first_column(graph: GraphEditor, mask: Node) -> bool:
    """Whether a mask is `columns <= positions` or its like, with no position before column 0."""
    order = order_of(mask)
    if not order:
        return False
    columns = order.low
    while fx.op(columns) in SPREADS and set(fx.shape(columns)[:-1]) <= {1}:
        columns = columns.all_input_nodes[0]
    known = graph.value(columns)
    is_counted = fx.op(columns) is aten.arange.default
    starts_at_zero = is_counted or (known is not None and known.dim() and not known[..., 0].any())
    return bool(starts_at_zero) and least(graph, order.high) >= (0 if order.or_equal else 1)


def written_positions(graph: GraphEditor) -> set[Node]:
    """The indices of the index_copy calls so far. PyTorch rejects a negative one."""
    return graph.once("written positions", set[Node])


def least(graph: GraphEditor, node: Node | float) -> float:
    """A proven lower limit of a size, or of a tensor of positions."""
    if not isinstance(node, Node):
        return node
    if isinstance(size := node.meta.get("val"), torch.SymInt):
        # Export takes a length to be at least 2, though 1 arrives, so only a sign is trusted.
        signed = size.node.expr.is_Symbol and fx.size_range(node, size.node.expr)[0] >= 0
        return 0 if signed else -math.inf
    if fx.dtype(node) != torch.int64:
        return -math.inf
    if node in written_positions(graph):
        return 0
    if (known := graph.value(node)) is not None and known.numel():
        return known.min().item()
    for first, second in match.sum(node):
        return least(graph, first) + least(graph, second)
    if fx.op(node) in (*PICKS, *SPREADS):
        return least(graph, node.all_input_nodes[0])
    return 0 if fx.op(node) is aten.arange.default else -math.inf
