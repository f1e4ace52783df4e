"""Reads torch's branches and loops, and runs them in eager."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.core.routine import rounds

_higher_order = torch.ops.higher_order
COND, WHILE_LOOP = _higher_order.cond, _higher_order.while_loop
SCAN, MAP = _higher_order.scan, _higher_order.map_impl
NAMES: dict[Any, str] = {COND: "cond", WHILE_LOOP: "while_loop", SCAN: "scan", MAP: "map"}


@dataclass(frozen=True)
class ControlFlow:
    """The arguments of one of these ops. Each body takes `carried`, the rows, and `shared`."""

    bodies: list[Any]
    predicate: Any
    carried: list[Any]
    sequences: list[Any]
    shared: list[Any]

    @classmethod
    def of(cls, op: object, args: Any) -> "ControlFlow":
        if op is COND:
            return cls(list(args[1:3]), args[0], [], [], list(args[3]))
        if op is WHILE_LOOP:
            return cls(list(args[:2]), None, list(args[2]), [], list(args[3]))
        if op is SCAN:
            return cls([args[0]], None, list(args[1]), list(args[2]), list(args[3]))
        return cls([args[0]], None, [], list(args[1]), list(args[2]))


def control_flow_in(graph: Graph) -> list[Node]:
    """Returns its own branches and loops, without those inside them."""
    return sorted(n for op in NAMES for n in graph.find_nodes(op="call_function", target=op))


def bodies_of(node: Node, owner: GraphModule) -> list[GraphModule]:
    return [getattr(owner, body.target) for body in ControlFlow.of(node.target, node.args).bodies]


def nested_in(graph: Graph, owner: GraphModule) -> list[tuple[Node, GraphModule]]:
    """Returns the branches and loops at any depth, each with the module that holds its bodies."""
    found = [(node, owner) for node in control_flow_in(graph)]
    for node, module in found:
        found += [
            (n, body) for body in bodies_of(node, module) for n in control_flow_in(body.graph)
        ]
    return found


def described(node: Node) -> str:
    """Such as "the cond at model.py:12"."""
    place = re.split(r"[/\\]", fx.source_line(node).partition(": ")[0])[-1]
    return f"the {NAMES[node.target]} " + (f"at {place}" if place else repr(node.name))


def parts_of(node: Node) -> list[str]:
    """Names each of its bodies."""
    parts = {COND: ["true branch", "false branch"], WHILE_LOOP: ["condition", "body"]}
    return [f"the {part} of {described(node)}" for part in parts.get(fx.op(node), ["body"])]


def evaluate(op: object, args: Any, run_body: Callable[[Any, list[Any]], Any]) -> tuple[Any, ...]:
    """Does what torch's op does, but stops a loop that does not end."""
    flow = ControlFlow.of(op, args)
    carried, body = flow.carried, flow.bodies[-1]
    if op is COND:
        return tuple(run_body(flow.bodies[0] if flow.predicate else body, flow.shared))
    if op is WHILE_LOOP:
        for _ in rounds():
            goes_on = run_body(flow.bodies[0], [*carried, *flow.shared])
            if not (goes_on[0] if isinstance(goes_on, tuple | list) else goes_on):
                return tuple(carried)
            carried = list(run_body(body, [*carried, *flow.shared]))
    made = []
    for rows in zip(*flow.sequences, strict=True):
        results = list(run_body(body, [*carried, *rows, *flow.shared]))
        carried = results[: len(carried)]
        made.append(results[len(carried) :])
    if not made:
        return tuple(op(*args))  # type: ignore[operator]
    return (*carried, *map(torch.stack, zip(*made, strict=True)))
