"""Decides what each node of one method runs on, and tags the nodes of each delegate."""

from collections import Counter
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants, drop_gradients
from xnnconfigs.claims.claim import Denial
from xnnconfigs.claims.support import SupportChecker
from xnnconfigs.pipeline.partition import tags
from xnnconfigs.pipeline.partition.delegates import NodeRun, group_into_runs
from xnnconfigs.registry.selection import Selection


@dataclass
class Partition:
    """One method, cut into stretches."""

    stretches: list[NodeRun] = field(default_factory=list)
    delegates: dict[str, NodeRun] = field(default_factory=dict)  # By their tags.
    denials: dict[Node, Denial] = field(default_factory=dict)
    fired: Counter[str] = field(default_factory=Counter)

    @property
    def outside(self) -> list[Node]:
        return [node for each in self.stretches if not each.delegated for node in each.nodes]


def partition(
    program: ExportedProgram, selection: Selection, per_op: bool, split_weights: bool
) -> Partition:
    constants = Constants(program)
    constants.note_small_contents()
    support = SupportChecker(selection, program, constants)
    weights = constants.data if split_weights else {}
    result = Partition(denials=support.denials)
    for graph in fx.graphs(program):
        claims = support.claims(graph)
        claim_of = {node: claim for claim in reversed(claims) for node in claim.nodes}
        found = group_into_runs(graph, claims, support, per_op, weights)
        result.stretches += found
        for stretch in found:
            if stretch.delegated:
                tag = f"tag{len(result.delegates)}"
                result.delegates[tag] = stretch
                tags.tag_delegate(tag, stretch.nodes, claim_of, constants)
        outside = [node for stretch in found if not stretch.delegated for node in stretch.nodes]
        inside = {node for stretch in found if stretch.delegated for node in stretch.nodes}
        upheld = [claim for claim in claims if claim.node in inside]
        tags.tag_fused_quantization(upheld)
        tags.let_planner_order_strides(graph, outside, result.delegates.values())
        result.fired.update(claim.config.name for claim in upheld)
    if constants.state:
        drop_gradients(program.graph)
    tags.keep_initial_state(program, constants)
    result.fired.update(support.swayed)
    return result
