"""Verdicts, and how a refusal outlives the decomposition of its node."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core import marks
from xnnconfigs.core.config import Config
from xnnconfigs.core.refusal import Cause, Refusal


@dataclass(frozen=True, eq=False)
class Claim:
    """A config takes a node."""

    config: Config
    node: Node
    nodes: Sequence[Node]  # With those that must be in the same delegate.


@dataclass(frozen=True)
class Denial:
    """A node stays outside."""

    config: str | None
    refusal: Refusal


def remember_denial(node: Node, denial: Denial) -> None:
    """Notes the first refusal of an ATen node. The ops that it decomposes into inherit the note."""
    if marks.DENIED.of(node):
        return
    note = {
        "op": fx.op_name(node),
        "config": denial.config or "",
        "cause": str(denial.refusal.cause),
        "reason": denial.refusal.reason,
        "advice": denial.refusal.advice,
    }
    marks.DENIED.put(node, note)


def inherited_denial(node: Node, own: Denial | None) -> Denial | None:
    """What was noted for the op that this node is a part of, or else its own denial."""
    note = marks.DENIED.of(node)
    if not note:
        return own
    reason = note["reason"]
    if note["op"] != fx.op_name(node):
        reason = f"it is part of {note['op']}, refused because {reason}"
    elif own:
        return own
    return Denial(note["config"] or None, Refusal(reason, Cause(note["cause"]), note["advice"]))


STEP = "xnnconfigs.step"
SHARED = "xnnconfigs.shared"
"""On a constant with several readers, of which a changed copy would add to the file."""
STORED = "xnnconfigs.stored"
"""The other way, on a serialized delegate's output: a Stored for each constant, by its hash."""


@dataclass(frozen=True)
class StoredConstant:
    """A constant in the .pte."""

    debug_handle: int  # Of its first reader.
    size: int


@dataclass(frozen=True)
class Step:
    """What a node is to the config that claimed it."""

    config: Config
    group: int  # The nodes of a group are serialized together.
    leads: bool
