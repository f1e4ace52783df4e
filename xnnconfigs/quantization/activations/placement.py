"""Where static int8 applies: convolutions, and the ops that lie between two of them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import int8_kernels
from xnnconfigs.analysis.axes import is_elementwise
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.core import marks
from xnnconfigs.core.disjoint import merged

aten = torch.ops.aten


class _Role(Enum):
    CONVOLUTION = auto()
    MOVE = auto()  # Its result lies on its operands' grid.
    RESIZE = auto()  # Its result is rounded to its operand's grid.
    POOL = auto()
    BINARY = auto()
    ACTIVATION = auto()


@dataclass
class Placement:
    convolutions: set[Node] = field(default_factory=set)
    results: list[Node] = field(default_factory=list)
    """These are rounded for all their readers."""
    entries: dict[Node, list[Node]] = field(default_factory=dict)
    """Float tensors, and the readers for which they are rounded."""
    exits: set[Node] = field(default_factory=set)
    """The results that float ops, or the caller, read."""
    groups: list[list[Node]] = field(default_factory=list)
    """The rounded tensors. Those of a group share a grid, so that joining them is a copy."""


def place(facts: Facts, candidates: Collection[Node], kept_float: Collection[Node]) -> Placement:
    """`candidates` are convolutions, and the tensors in `wide` stay float."""
    nodes = next(iter(candidates)).graph.nodes if candidates else ()
    roles = {
        node: role
        for node in nodes
        if (role := _role(facts, node, candidates)) and node not in kept_float
        if not any(operand in kept_float for operand in _operands(node, role))
    }
    members = _between_convolutions(roles)
    found = Placement({node for node, role in members.items() if role is _Role.CONVOLUTION})
    qparams: dict[Node, Node] = {}  # For each member, a rounded tensor whose grid it has.
    shared: list[list[Node]] = []
    for node, role in members.items():
        operands = _operands(node, role)
        for operand in (operand for operand in operands if operand not in members):
            found.entries.setdefault(operand, []).append(node)
            shared.append([operand])
        sources = [qparams.get(operand, operand) for operand in operands]
        if role is _Role.MOVE:
            qparams[node] = sources[0]
            shared.append(sources)
        elif not _is_rounded_later(node, members):
            found.results.append(node)
            shared.append([node, *sources] if role is _Role.RESIZE else [node])
        if role is not _Role.POOL and not node.users.keys() <= members.keys():
            found.exits.add(qparams.get(node, node))
    found.groups = [sorted(group) for group in merged(shared)]
    return found


def _role(facts: Facts, node: Node, candidates: Collection[Node]) -> _Role | None:
    op, results = fx.op(node), fx.tensors(node)
    if not op or not results or results[0].dtype != torch.float32 or fx.data_sizes(node):
        return None
    if marks.RESERVED.of(node):
        return None
    if node in candidates:
        return _Role.CONVOLUTION
    operands = [operand for operand in node.all_input_nodes if fx.tensors(operand)]
    if any(fx.tensors(n)[0].dtype != torch.float32 or facts.value(n) is not None for n in operands):
        return None
    named = fx.arguments(node) if op in (aten.pad.default, aten.constant_pad_nd.default) else {}
    if op in int8_kernels.MOVES.ops or (
        named and not named["value"] and named.get("mode") in (None, "constant")
    ):
        return _Role.MOVE
    if op in int8_kernels.POOLS.ops or op in int8_kernels.RESIZES.ops:
        return _Role.POOL if op in int8_kernels.POOLS.ops else _Role.RESIZE
    if len(operands) == 1 and (is_elementwise(node) or op in int8_kernels.LOOKUPS.ops):
        return _Role.ACTIVATION
    is_binary = op in int8_kernels.BINARY.ops and not node.kwargs
    return _Role.BINARY if is_binary and len(operands) == 2 else None


def _operands(node: Node, role: _Role) -> list[Node]:
    tensors = [operand for operand in node.all_input_nodes if fx.tensors(operand)]
    return tensors[:1] if role is _Role.CONVOLUTION else tensors


def _between_convolutions(roles: dict[Node, _Role]) -> dict[Node, _Role]:
    """A lone convolution would gain nothing over one that quantizes its input as it runs."""
    convolutions = {node for node, role in roles.items() if role is _Role.CONVOLUTION}
    after, before = set(convolutions), set(convolutions)
    for node, role in roles.items():
        if after.intersection(_operands(node, role)):
            after.add(node)
    for node in reversed(roles):
        if before.intersection(node.users):
            before.add(node)
    members = {}
    for node, role in roles.items():
        operands = _operands(node, role)
        if role is _Role.CONVOLUTION:
            is_member = operands[0] in after or bool(before.intersection(node.users))
        else:
            # A clamp is free, and a pool makes less to dequantize.
            is_cheap = role is _Role.POOL or fx.op(node) in int8_kernels.CLAMPS.ops
            is_member = (node in after and node in before) or (is_cheap and operands[0] in members)
        if is_member:
            members[node] = role
    return members


def _is_rounded_later(node: Node, members: dict[Node, _Role]) -> bool:
    """A kernel clamps its own result, and a chain of activations is one lookup table."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    if not user or members.get(user) is not _Role.ACTIVATION:
        return False
    return members[node] is _Role.ACTIVATION or (
        fx.op(user) in int8_kernels.CLAMPS.ops and not _is_followed_by_activation(user, members)
    )


def _is_followed_by_activation(node: Node, members: dict[Node, _Role]) -> bool:
    return len(node.users) == 1 and members.get(next(iter(node.users))) is _Role.ACTIVATION
