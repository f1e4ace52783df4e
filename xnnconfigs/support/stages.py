"""Cuts a graph into the fewest stages, in time linear in its size.

A unit is a set of nodes that stay together. An inside unit gets the lowest stage that its inputs
allow: a path that leaves a stage, and comes back inside, lands in a later one.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch.fx import Node


@dataclass(eq=False)
class Unit:
    nodes: list[Node]
    inside: bool
    stage: int = 0  # An outside unit runs before the inside ones of its stage.
    inputs: dict["Unit", None] = field(default_factory=dict, repr=False)
    users: dict["Unit", None] = field(default_factory=dict, repr=False)


def merged(groups: Iterable[Sequence[Node]]) -> list[list[Node]]:
    """Joins the groups that share a node."""
    home: dict[Node, list[Node]] = {}
    for group in groups:
        parts = list({id(home[n]): home[n] for n in group if n in home}.values())
        joined = max(parts, key=len, default=[])
        others = [n for part in parts if part is not joined for n in part]
        for node in dict.fromkeys([*others, *(n for n in group if n not in home)]):
            joined.append(node)
            home[node] = joined
    return list({id(group): group for group in home.values()}.values())


def staged(
    nodes: Sequence[Node], inside: Iterable[Sequence[Node]], outside: Iterable[Sequence[Node]] = ()
) -> list[Unit]:
    """All units in an order in which they can run. A group that waits on itself is broken up."""
    place = {node: index for index, node in enumerate(nodes)}
    groups = [(sorted(g, key=place.__getitem__), True) for g in inside]
    groups += [(sorted(g, key=place.__getitem__), False) for g in outside]
    while True:
        unit_of = {n: unit for unit in (Unit(*group) for group in groups) for n in unit.nodes}
        unit_of |= {node: Unit([node], False) for node in nodes if node not in unit_of}
        order = _sorted(unit_of, place)
        done = set(order)
        stuck = [unit_of[n] for n in nodes if unit_of[n] not in done and len(unit_of[n].nodes) > 1]
        if not stuck:
            break
        groups = [group for group in groups if group[0] is not stuck[0].nodes]
    for unit in order:
        unit.stage = max((u.stage + (u.inside and not unit.inside) for u in unit.inputs), default=0)
    return order


def _sorted(unit_of: dict[Node, Unit], place: dict[Node, int]) -> list[Unit]:
    for node, unit in unit_of.items():
        for source in (unit_of[n] for n in node.all_input_nodes if unit_of[n] is not unit):
            unit.inputs[source] = source.users[unit] = None
    waiting = {unit: len(unit.inputs) for unit in unit_of.values()}
    ready = sorted((place[u.nodes[-1]], u) for u, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for user in order[-1].users:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (place[user.nodes[-1]], user))
    return order
