"""Charges each leftover, and each cut between two delegates, to the node that causes it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core.refusal import Cause
from xnnconfigs.report.cost import estimate_cut
from xnnconfigs.report.model import Leftover
from xnnconfigs.report.origins import origin_of

Leftovers = Mapping[Node, Leftover]


def culprits(leftovers: Leftovers, spared: Collection[Node]) -> dict[Node, Node]:
    """One node answers for all parts of a call, and for the views and sizes around it."""
    calls = defaultdict(list)
    for node, leftover in leftovers.items():
        if node in spared or not _only_follows(node, leftover):
            calls[origin_of(node).node, leftover.module, leftover.source].append(node)
    found: dict[Node, Node] = {}
    for parts in calls.values():
        found |= dict.fromkeys(parts, max(parts, key=lambda n: _weight(leftovers[n])))
    waiting = sorted(found, key=lambda node: _weight(leftovers[node]), reverse=True)
    for node in waiting:
        for near in (*node.all_input_nodes, *node.users):
            if near not in found and (near in leftovers or fx.op(near) is operator.getitem):
                found[near] = found[node]
                waiting.append(near)
    return {node: found.get(node, node) for node in leftovers}


def _only_follows(node: Node, leftover: Leftover) -> bool:
    return not fx.tensors(node) or (leftover.cause is Cause.COST and fx.moves_data(node))


def _weight(leftover: Leftover) -> tuple[bool, bool, float]:
    """An index or a mask among a call's parts is seldom why it stays outside."""
    is_urgent = leftover.cause is Cause.UNBOUNDED_SIZE
    return is_urgent, leftover.cause is not Cause.DTYPE, leftover.cost_us


def charge_cut(
    between: list[Node],
    inside: Collection[Node],
    leftovers: Leftovers,
    blamed: Mapping[Node, Node],
    spared: Collection[Node],
) -> None:
    """`between` runs on fallback kernels. It is a cut if a delegate feeds another through it."""
    fed = _reached(between, inside, lambda node: node.all_input_nodes)
    feeding = _reached(reversed(between), inside, lambda node: node.users)
    path = [node for node in between if node in fed and node in feeding and node in blamed]
    # A cache is handed over where it lies, and its write makes the cut, not the reads after it.
    writes = [node for node in path if node in spared and not fx.moves_data(node)]
    blamed_here = [leftovers[blamed[node]] for node in writes[:1] or path]
    cutters = {(c.called, c.module, c.source): c for c in blamed_here}.values()  # One for a call.
    cost = estimate_cut(node for node in path[:1] + path[-1:] if node not in spared)
    for cutter in cutters:
        cutter.cuts = True
        cutter.cost_us += cost / len(cutters)


def _reached(
    nodes: Iterable[Node], inside: Collection[Node], neighbours: Callable[[Node], Iterable[Node]]
) -> set[Node]:
    reached: set[Node] = set()
    for node in nodes:
        if any(near in inside or near in reached for near in neighbours(node)):
            reached.add(node)
    return reached
