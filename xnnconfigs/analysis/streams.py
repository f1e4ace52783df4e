"""Finds the tensors whose channels can all be rotated together without changing any result.

    h = h + linear(f(linear(rms_norm(h) * gain)))

A sum, a scale for each row and an RMS norm commute with a rotation of the last axis. The linears
that read and write such a stream can take the rotation into their weights.
"""

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES, sources_of_axis
from xnnconfigs.analysis.constants import fill_value
from xnnconfigs.analysis.graph import Facts, operands_of
from xnnconfigs.analysis.layers import linear_of
from xnnconfigs.core import marks
from xnnconfigs.core.disjoint import merged

aten = torch.ops.aten
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList)
_MOVES = (*RESHAPES, *PERMUTES, aten.slice.Tensor, aten.select.int, aten.cat.default)
_PICKS = (aten.index_select.default, aten.index.Tensor)
_COPIES = (aten.clone.default, aten.alias.default, aten.neg.default)
_JOINED_ROWS = "xnnconfigs.joined_rows.default"


@dataclass(frozen=True)
class Stream:
    """Tensors that are joined by ops which commute with a rotation."""

    tensors: list[Node]
    sources: list[Node]
    """Those of them that another kind of op makes."""
    exits: list[tuple[Node, Node]]
    """Each tensor that another kind of op reads, with that reader."""
    norms: int

    @property
    def channels(self) -> int:
        return fx.shape(self.tensors[0])[-1]


def streams_of(graph: Graph, facts: Facts) -> dict[Node, Stream]:
    """By each of their tensors. Most have one tensor, and no norm."""
    carried = {n: _carried(facts, n) for n in graph.nodes if _has_channels(n)}
    _cut_dead_ends(facts, carried)
    found: dict[Node, Stream] = {}
    for members in merged([node, *operands] for node, operands in carried.items()):
        tensors = sorted(members)
        readings = [(x, user) for x in tensors for user in x.users]
        outside = [(x, user) for x, user in readings if x not in carried.get(user, ())]
        norms = [user for _, user in outside if _takes_length(user)]
        whole = {
            n
            for n in (*tensors, *(user for _, user in outside))
            if fx.op(n) is aten.rms_norm.default
        }
        stream = Stream(
            tensors,
            [x for x in tensors if not carried[x]],
            [(x, user) for x, user in outside if user not in norms and not _takes_size(user)],
            len(norms) + len(whole),
        )
        found |= dict.fromkeys(tensors, stream)
    return found


def _cut_dead_ends(facts: Facts, carried: dict[Node, list[Node]]) -> None:
    """Ends a stream before a sum that adds a foreign tensor, if no layer or norm reads that sum.

    Such a term is often a mask of -1e9, which a rotation would spread over all channels.
    """
    read: set[Node] = set()
    for node in reversed(carried):
        for user in node.users:
            is_norm = _takes_length(user) or fx.op(user) is aten.rms_norm.default
            is_passed_on = user in read and (node in carried[user] or gain_of(facts, user))
            if is_norm or is_passed_on or linear_of(user):
                read.add(node)
    own = set(read)
    for node, operands in carried.items():
        if node in read:
            continue
        if linear_of(node) or (operands and own.issuperset(operands)):
            own.add(node)
        elif fx.op(node) in _SUMS:
            carried[node] = []


def gain_of(facts: Facts, node: Node) -> tuple[Node, torch.Tensor] | None:
    """For `x * gain` and `rms_norm(x, gain)` with a constant gain by channel: x, and the gain."""
    norm = match.call(node, aten.rms_norm.default)
    pairs = [(norm["input"], norm["weight"])] if norm else match.product(node)
    for x, gain in pairs if not norm or len(norm["normalized_shape"]) == 1 else ():
        data = facts.value(gain)
        is_alike = isinstance(x, Node) and _has_channels(x) and fx.shape(x) == fx.shape(node)
        if data is None or not is_alike or marks.RESERVED.of(node):
            continue
        if data.dim() and data.numel() == data.shape[-1] == fx.shape(node)[-1]:
            return (x, data.flatten().float()) if data.isfinite().all() else None
    return None


def is_zero(facts: Facts, node: Node) -> bool:
    number = fill_value(facts, node)
    return number is not None and bool(number == 0)


def _has_channels(node: Node) -> bool:
    shape = fx.shape(node) if fx.dtype(node) == torch.float32 else ()
    return bool(shape) and not fx.is_dynamic(shape[-1]) and shape[-1] > 1


def _carried(facts: Facts, node: Node) -> list[Node]:
    """Returns the operands whose rotation would rotate the result, if there are any."""
    op, channels = fx.op(node), fx.shape(node)[-1]
    # A bool or integer operand takes part in arithmetic too, and cannot be rotated.
    tensors = [n for n in operands_of(node) if fx.dtype(n)]
    full = [n for n in tensors if _has_channels(n) and fx.shape(n)[-1] == channels]
    if not full or marks.RESERVED.of(node):
        return []
    if op in _SUMS:
        return full if len(full) == 2 else []
    if op in (aten.mul.Tensor, aten.div.Tensor):
        by_row = all(fx.shape(n)[-1:] in ((), (1,)) for n in tensors if n not in full)
        is_dividend = op is aten.mul.Tensor or full[0] is node.args[0]
        return full if len(full) == 1 and by_row and is_dividend else []
    if op in _COPIES:
        return full
    if op in _MOVES:
        keeps_last = sources_of_axis(node, -1) == dict.fromkeys(full, -1)
        return full if full == tensors and keeps_last else []
    # The other operands of these are indices or masks.
    floats = [n for n in tensors if fx.tensors(n)[0].is_floating_point()]
    if str(op) == _JOINED_ROWS:
        return full if full == floats else []
    return full if full == floats == [node.args[0]] and _spares_channels(node) else []


def _spares_channels(node: Node) -> bool:
    """For an op with one float operand: whether it treats each channel alike, and is linear."""
    op, rank = fx.op(node), len(fx.shape(node.all_input_nodes[0]))
    if op not in (aten.rms_norm.default, aten.masked_fill.Scalar, *_PICKS, *_REDUCTIONS):
        return False
    named = fx.arguments(node)
    if op is aten.rms_norm.default:
        return len(named["normalized_shape"]) == 1
    if op is aten.index_select.default:
        return named["dim"] % rank < rank - 1
    if op is aten.index.Tensor:
        masks = [n for n in named["indices"] if n and fx.dtype(n) in (torch.bool, torch.uint8)]
        return len(named["indices"]) + sum(len(fx.shape(mask)) - 1 for mask in masks) < rank
    if op is aten.masked_fill.Scalar:
        return named["value"] == 0 and fx.shape(named["mask"])[-1:] in ((), (1,))
    return bool(named["dim"]) and all(dim % rank < rank - 1 for dim in named["dim"])


def _takes_length(node: Node) -> bool:
    """Whether it reads only the length of each row, which a rotation keeps."""
    norm = match.call(node, aten.linalg_vector_norm.default)
    if norm:
        return norm["ord"] == 2 and _is_over_channels(node)
    power = match.power(node)
    is_square = power is not None and power.exponent == 2 and bool(node.users)
    return is_square and all(fx.op(n) in _REDUCTIONS and _is_over_channels(n) for n in node.users)


def _is_over_channels(reduction: Node) -> bool:
    named = fx.arguments(reduction)
    rank = len(fx.shape(named["self"]))
    return any(dim % rank == rank - 1 for dim in named["dim"] or ())


def _takes_size(node: Node) -> bool:
    return fx.op(node) in (aten.sym_size.int, aten.zeros_like.default, aten.new_zeros.default)
