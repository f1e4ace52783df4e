"""Groups claimed nodes into delegates, and lets the policies judge each group."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.stages import Unit, staged
from xnnconfigs.claims.claim import Claim, Denial
from xnnconfigs.claims.support import SupportChecker
from xnnconfigs.core.disjoint import merged
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.pipeline.partition.loading import cut_for_loading

_PERMUTE = torch.ops.aten.permute_copy.default
_KNOT = Refusal(
    "it must share a delegate with nodes on both sides of an op that stays outside",
    Cause.QUANTIZATION,
)


@dataclass
class NodeRun:
    """Calls that run one after another, in one delegate or on fallback kernels."""

    nodes: list[Node]
    delegated: bool


def group_into_runs(
    graph: Graph,
    claims: list[Claim],
    support: SupportChecker,
    per_op: bool,
    weights: Collection[Node],
) -> list[NodeRun]:
    """A delegate is cut if it holds a lot of `weights`."""
    nodes = list(graph.nodes)
    groups = merged([n for n in claim.nodes if n.op == "call_function"] for claim in claims)
    while True:
        units = staged(nodes, groups)
        _sink_moves(units)
        refused = {} if per_op else _refused_by_policy(units, support)
        if not refused:
            break
        support.denials |= refused
        groups = [group for group in groups if group[0] not in refused]

    cut_for_loading(units, weights)
    inside = {node for unit in units if unit.inside for node in unit.nodes}
    for claim in claims:
        if claim.node not in inside:
            support.denials.setdefault(claim.node, Denial(claim.config.name, _KNOT))
    runs: dict[tuple[int, bool, int], list[Node]] = defaultdict(list)
    for index, unit in enumerate(units):
        calls = [node for node in unit.nodes if node.op == "call_function"]
        runs[unit.stage, unit.inside, index if per_op and unit.inside else 0] += calls
    return [NodeRun(runs[key], key[1]) for key in sorted(runs) if runs[key]]


def _refused_by_policy(units: list[Unit], support: SupportChecker) -> dict[Node, Denial]:
    refused: dict[Node, Denial] = {}
    for piece in _pieces(units):
        members = [node for unit in piece for node in unit.nodes]
        if denial := support.by_policy("delegate", members, None):
            refused |= dict.fromkeys(members, denial)
    return refused


def _sink_moves(units: list[Unit]) -> None:
    """Data that is only rearranged on its way in joins the first delegate that reads it."""
    incoming: dict[Unit, None] = {}
    for unit in units:
        fed = any(u.inside and u.stage == unit.stage and u not in incoming for u in unit.inputs)
        if unit.inside and not fed and all(map(fx.moves_data, unit.nodes)):
            incoming[unit] = None
    for unit in reversed(incoming):
        if unit.users and all(user.inside for user in unit.users):
            unit.stage = min(user.stage for user in unit.users)


def _pieces(units: list[Unit]) -> list[list[Unit]]:
    """Each delegate, and apart from it each loose end of mere views and slices."""
    by_head = {unit.nodes[0]: unit for unit in units if unit.inside}
    links = (
        [head, *(u.nodes[0] for u in unit.inputs if u.inside and u.stage == unit.stage)]
        for head, unit in by_head.items()
    )
    pieces: dict[Node | int, list[Unit]] = defaultdict(list)
    for heads in merged(links):
        nodes = [node for head in heads for node in by_head[head].nodes]
        loose = all(fx.moves_data(node) and fx.op(node) is not _PERMUTE for node in nodes)
        pieces[heads[0] if loose else by_head[heads[0]].stage] += [by_head[h] for h in heads]
    return list(pieces.values())
