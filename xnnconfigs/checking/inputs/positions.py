"""Finds the inputs of a program that are positions, and how far they go."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.core.sizes import Size, size_of

aten = torch.ops.aten
_INTEGERS = (torch.int64, torch.int32)
_COMPARISONS = (aten.lt, aten.le, aten.gt, aten.ge, aten.eq)
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
# Their results count or measure their input, and are no position if it is one.
_NOT_POSITIONS = (aten.sym_size, aten.sum, aten.cumsum, aten.zeros_like, aten.ones_like)
_WRAPS = (aten.remainder, aten.fmod)
_SHIFTS = (aten.add, aten.sub, aten.floor_divide, aten.div, *_WRAPS, *_COMPARISONS)
_WITHOUT_A_BOUND = 64


@dataclass
class Positions:
    inputs: set[int] = field(default_factory=set)  # Their places among the program's inputs.
    capacity: int = 0
    count: Size = 1  # How many one call writes.
    thresholds: set[int] = field(default_factory=set)  # The numbers that they meet in the graph.


def positions_of(program: Snapshot) -> Positions:
    """An integer input is one if it says where to write, meets column numbers, or gives a size."""
    sources: dict[Node, set[int]] = defaultdict(set)
    for place, node in enumerate(program.inputs):
        if _is_integer(node):
            sources[node].add(place)
    found, written, bounds, laps = Positions(), [], [], 1
    numbers: dict[int, set[int]] = defaultdict(set)
    for node in program.graph.nodes:
        packet = getattr(fx.op(node), "overloadpacket", None)
        read = {place for n in node.all_input_nodes for place in sources[n]}
        if not read or packet in _NOT_POSITIONS:
            continue
        if _is_integer(node):
            sources[node] = read
        if packet in _SHIFTS:
            for place in read:
                numbers[place] |= {abs(n) for n in node.args if type(n) is int}
        laps = 2 if packet in _WRAPS else laps
        if fx.op(node) in fx.WRITES and (axis := _written_axis(node, sources)) is not None:
            written.append(_most(node, fx.shape(node)[axis]))
            values = [n for n in node.all_input_nodes if fx.dtype(n)][-1]
            if len(fx.shape(values)) == len(fx.shape(node)):
                found.count = fx.shape(values)[axis]
        elif fx.op(node) in _ITEMS:
            bounds.append(_most(node, size_of(node.meta["val"])) + 1)
        elif columns := packet in _COMPARISONS and _column_numbers(node, sources):
            bounds.append(_most(columns, fx.shape(columns)[-1]))
        else:
            continue
        found.inputs |= read
    if not written and program.updated:  # A custom op may write the state.
        written = [longest_state_axis(program)]
    known = [bound for bound in bounds if bound > 1]
    found.capacity = laps * max(written) if written else max(known, default=_WITHOUT_A_BOUND)
    found.thresholds = {*written, *known}.union(*(numbers[place] for place in found.inputs))
    return found


def longest_state_axis(program: Snapshot) -> int:
    return max((size for state in program.updated.values() for size in fx.shape(state)), default=1)


def _is_integer(node: Node) -> bool:
    return fx.dtype(node) in _INTEGERS or isinstance(node.meta.get("val"), torch.SymInt)


def _most(node: Node, size: Size) -> int:
    """0 if it has no bound."""
    return (fx.size_range(node, size)[1] or 0) if fx.is_dynamic(size) else int(size)


def _written_axis(write: Node, sources: dict[Node, set[int]]) -> int | None:
    named = fx.arguments(write)
    if "indices" in named:
        return next((axis for axis, n in enumerate(named["indices"]) if n and sources[n]), None)
    index = named.get("index", named.get("start"))
    return named["dim"] if isinstance(index, Node) and sources[index] else None


def _column_numbers(comparison: Node, sources: dict[Node, set[int]]) -> Node | None:
    others = (n for n in comparison.all_input_nodes if not sources[n] and fx.dtype(n) in _INTEGERS)
    return next((n for n in others if fx.shape(n)[-1:] not in ((), (1,))), None)
