"""Writes the decisions into node metadata, which is all that a partitioner may change."""

from collections.abc import Iterable

from executorch.backends.xnnpack.utils.quant_utils import tag_as_implicit_q_dq
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants, is_fake
from xnnconfigs.claims.claim import SHARED, STEP, Claim, Step
from xnnconfigs.claims.upstream.subgraph import fused_quantization
from xnnconfigs.compat.assertions import raise_lower_limits
from xnnconfigs.core import marks
from xnnconfigs.core.config import Upstream
from xnnconfigs.core.disjoint import merged
from xnnconfigs.core.sizes import Size, data_symbols, dynamic_count, shrinks_with, size_of
from xnnconfigs.pipeline.partition.delegates import NodeRun


def tag_delegate(
    tag: str, nodes: list[Node], claim_of: dict[Node, Claim], constants: Constants
) -> None:
    claims = dict.fromkeys(claim_of[node] for node in nodes)
    groups = merged([n for n in claim.nodes if n.op == "call_function"] for claim in claims)
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    for node in nodes:
        claim = claim_of[node]
        node.meta["delegation_tag"] = tag
        node.meta[STEP] = Step(claim.config, group_of[node], node is claim.node)
        read = claim.nodes if isinstance(claim.config, Upstream) else node.all_input_nodes
        for constant in read:
            if constant in constants.data:
                constant.meta.setdefault("delegation_tag", tag)
                constant.meta[SHARED] = len(constant.users) > 1


def tag_fused_quantization(claims: list[Claim]) -> None:
    for claim in claims:
        if isinstance(claim.config, Upstream):
            for node in fused_quantization(claim):
                tag_as_implicit_q_dq(node)


def keep_initial_state(program: ExportedProgram, constants: Constants) -> None:
    """ExecuTorch drops a mutable buffer's contents unless told otherwise."""
    weights = {**program.constants, **program.state_dict}
    for node, name in constants.state.items():
        data = weights.get(name)
        if data is None:
            continue
        is_zero = marks.STARTS_AT_ZERO.of(node) if is_fake(data) else not data.any()
        if not is_zero:
            node.meta["et_init_buffer"] = True


def let_planner_order_strides(
    graph: Graph, outside: list[Node], delegates: Iterable[NodeRun]
) -> None:
    """Memory planning cannot order the strides of a tensor whose inner size may be 0.

    So the size's `>= 0` assertion becomes `>= 1`, or `>= 2` if a dynamic axis follows. Every
    rewrite and claim is made by now, and assertions are not emitted, so 0 and 1 still arrive.
    """
    readers = [*outside, graph.output_node()]
    planned = [t for node in readers for n in (node, *node.all_input_nodes) for t in fx.tensors(n)]
    for members in (set(delegate.nodes) for delegate in delegates):
        planned += [t for n in members if not members.issuperset(n.users) for t in fx.tensors(n)]
    least: dict[Size, int] = {}
    for shape in {tuple(map(size_of, tensor.shape)) for tensor in planned}:
        for dim in range(1, len(shape)):
            needed = 2 if dynamic_count(shape[dim + 1 :]) else 1
            for symbol in data_symbols([shape[dim]]):
                if not shrinks_with(shape[dim], symbol):  # Raising that would lower its bound.
                    least[symbol] = max(needed, least.get(symbol, 0))
    raise_lower_limits(graph, least)
