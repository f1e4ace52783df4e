"""What can be proven about the integers that a mask compares."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.masks import comparison_of

aten = torch.ops.aten
PICKS = (
    *(aten.slice.Tensor, aten.narrow.default, aten.select.int, aten.index.Tensor),
    *(aten.index_select.default, aten.unsqueeze.default),
)
SPREADS = (aten.unsqueeze.default, aten.reshape.default, aten.expand.default)
INTEGERS = (torch.int64, torch.int32)
LARGEST_OFFSET = 2**30
_EXACT = 2**22


@dataclass(frozen=True)
class Inequality:
    """`low < high`, or `low <= high`."""

    low: Node
    high: Node
    or_equal: bool


def order_of(mask: Node) -> Inequality | None:
    """For a comparison of two int64 tensors."""
    found = comparison_of(mask)
    if not found or not found.is_order:
        return None
    low, high = found.left, found.right
    if isinstance(low, Node) and isinstance(high, Node) and low is not high:
        are_int64 = fx.dtype(low) == fx.dtype(high) == torch.int64
        return Inequality(low, high, found.holds_if_equal) if are_int64 else None
    return None


@dataclass(frozen=True)
class Shifted:
    """`base + offset`, with reshapes and expands at any point."""

    base: Node
    offset: int
    keeps_last_axis: bool


def shifted(node: Node) -> Shifted:
    """Takes the integers that were added off a tensor of integers."""
    offset, last, keeps_last_axis = 0, fx.shape(node)[-1:], True
    while (step := shift_of(node)) or fx.op(node) in SPREADS:
        if abs(offset + step) >= LARGEST_OFFSET:
            break
        node, offset = node.all_input_nodes[0], offset + step
        keeps_last_axis &= fx.shape(node)[-1:] == last
    return Shifted(node, offset, keeps_last_axis)


def shift_of(node: Node) -> int:
    """n, if the node is `x + n`. Else 0."""
    named = match.call(node, aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar)
    if not named or named["alpha"] != 1 or type(named["other"]) is not int:
        return 0
    shift = named["other"] if fx.base_name(node) == "add" else -named["other"]
    return shift if abs(shift) < LARGEST_OFFSET and fx.dtype(node) in INTEGERS else 0


def counts_up(node: Node) -> bool:
    """Whether a tensor is arange(n), perhaps reshaped, or moved up a little."""
    found = shifted(node) if fx.dtype(node) == torch.int64 else None
    return bool(found and fx.op(found.base) is aten.arange.default and 0 <= found.offset < _EXACT)


def first_column(graph: Facts, node: object, capacity: int) -> int | None:
    """n, if the node is arange(n, n + capacity) along its last axis."""
    if not isinstance(node, Node) or fx.dtype(node) not in INTEGERS:
        return None
    found = shifted(node)
    if fx.shape(node)[-1:] != (capacity,) or not found.keeps_last_axis:
        return None
    known = graph.value(found.base)
    if known is None:
        return found.offset if fx.op(found.base) is aten.arange.default else None
    start = int(known.flatten()[0])
    return start + found.offset if (known == torch.arange(capacity) + start).all() else None


def is_exact_in_float(node: Node) -> bool:
    most = [fx.size_range(node, size)[1] for size in fx.shape(node)]
    bounded = [size for size in most if size is not None]
    return counts_up(node) and bounded == most and math.prod(bounded) < _EXACT


def shows_first_column(graph: Facts, mask: Node) -> bool:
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


def written_positions(graph: Facts) -> set[Node]:
    """The indices of the index_copy calls so far. PyTorch rejects a negative one."""
    return graph.once("written positions", set[Node])


def least(graph: Facts, node: Node | float) -> float:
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
