"""What an analysis needs of the graph that it is asked about."""

from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx

T = TypeVar("T")


class Facts(Protocol):
    """A `GraphEditor` is one."""

    def value(self, node: object) -> torch.Tensor | None:
        """The contents of a stored constant."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make()`, remembered under `key`."""


class Editor(Facts, Protocol):
    """For an analysis whose answer is a node."""

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Adds a call."""


def behind(node: Node, sources: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The node and all that `sources` leads to, in the graph's order.

    A graph may be thousands of nodes deep, so walk it with this, and do not recurse.
    """
    found, waiting = {node}, [node]
    for each in waiting:
        new = set(sources(each)) - found
        found |= new
        waiting += new
    return sorted(found)


def is_result(node: Node) -> bool:
    """Whether the program returns it, or writes it to a buffer."""
    return any(user.op == "output" for user in node.users)


def nearby(node: Node, ops: Container[object], most: int) -> list[Node]:
    """The node and about that many of those behind it through these ops, the nearest first."""
    steps = [node]
    for step in steps:
        if fx.op(step) in ops and len(steps) < most:
            steps += [n for n in step.all_input_nodes if n not in steps]
    return steps


def operands_of(node: Node) -> list[Node]:
    """As `all_input_nodes`, but one that is read in two roles comes twice."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found
