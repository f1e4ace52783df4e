"""Cuts a graph into the fewest stages, in time linear in its size.

A unit is a set of nodes that stay together. An inside unit gets the lowest stage that its inputs
allow: a path that leaves a stage, and comes back inside, lands in a later one.
"""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from torch.fx import Node


@dataclass(eq=False)
class Unit:
    nodes: list[Node]
    inside: bool
    stage: int = 0  # An outside unit runs before the inside ones of its stage.
    inputs: dict["Unit", None] = field(default_factory=dict, repr=False)
    users: dict["Unit", None] = field(default_factory=dict, repr=False)


def staged(
    nodes: Sequence[Node], inside: Iterable[Sequence[Node]], outside: Iterable[Sequence[Node]] = ()
) -> list[Unit]:
    """All units in an order in which they can run. A group that waits on itself is broken up."""
    position = {node: index for index, node in enumerate(nodes)}
    groups = [(sorted(g, key=position.__getitem__), True) for g in inside]
    groups += [(sorted(g, key=position.__getitem__), False) for g in outside]
    while True:
        unit_of = {n: unit for unit in (Unit(*group) for group in groups) for n in unit.nodes}
        unit_of |= {node: Unit([node], False) for node in nodes if node not in unit_of}
        order = _sorted(unit_of, position)
        done = set(order)
        stuck = [unit_of[n] for n in nodes if unit_of[n] not in done and len(unit_of[n].nodes) > 1]
        if not stuck:
            break
        groups = [group for group in groups if group[0] is not stuck[0].nodes]
    for unit in order:
        unit.stage = max((u.stage + (u.inside and not unit.inside) for u in unit.inputs), default=0)
    return order


def _sorted(unit_of: dict[Node, Unit], position: dict[Node, int]) -> list[Unit]:
    for node, unit in unit_of.items():
        for source in (unit_of[n] for n in node.all_input_nodes if unit_of[n] is not unit):
            unit.inputs[source] = source.users[unit] = None
    sorter = TopologicalSorter({unit: unit.inputs for unit in unit_of.values()})
    with suppress(CycleError):  # The units that can run are still given.
        sorter.prepare()
    ready: list[tuple[int, Unit]] = []
    order: list[Unit] = []
    while True:
        for unit in sorter.get_ready():
            heapq.heappush(ready, (position[unit.nodes[-1]], unit))
        if not ready:
            return order
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
