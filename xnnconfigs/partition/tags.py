"""Writes the decisions into node metadata, which is all that a partitioner may change."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.xnnpack.utils.quant_utils import is_dequant, is_quant, tag_as_implicit_q_dq
from executorch.exir.backend.partitioner import DelegationSpec
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs._private import FakeTensor
from xnnconfigs.constants import Constants
from xnnconfigs.partition.claims import Claim
from xnnconfigs.partition.operands import SHARED
from xnnconfigs.partition.stages import merged
from xnnconfigs.serialize.backend import delegation_spec
from xnnconfigs.serialize.emit import STEP, Step
from xnnconfigs.sizes import data_symbols, dynamic_count, size_of


def tag_delegate(
    tag: str, nodes: list[Node], claim_of: dict[Node, Claim], constants: Constants
) -> DelegationSpec:
    claims = dict.fromkeys(claim_of[node] for node in nodes)
    groups = merged([n for n in claim.nodes if n.op == "call_function"] for claim in claims)
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    for node in nodes:
        claim = claim_of[node]
        node.meta["delegation_tag"] = tag
        node.meta[STEP] = Step(claim.config, group_of[node], node is claim.node)
        wanted = claim.nodes if claim.config.kind == "upstream" else node.all_input_nodes
        for constant in (n for n in wanted if n in constants.data):
            constant.meta.setdefault("delegation_tag", tag)
            constant.meta[SHARED] = len(constant.users) > 1
    return delegation_spec(nodes[0], tag)


def tag_fused_quantization(claims: Iterable[Claim]) -> None:
    for claim in (c for c in claims if c.config.kind == "upstream"):
        for node in claim.nodes:
            if node is not claim.node and (is_quant(node) or is_dequant(node)):
                tag_as_implicit_q_dq(node)


def keep_initial_state(
    constants: Constants, stored: dict[str, torch.Tensor], zero: set[str]
) -> None:
    """ExecuTorch drops a mutable buffer's contents unless told otherwise.

    partition() is shown fake weights, so contents not known to be zero are kept.
    """
    for node, name in constants.state.items():
        data = stored.get(name)
        if data is not None and (name not in zero if isinstance(data, FakeTensor) else data.any()):
            node.meta["et_init_buffer"] = True


def drop_gradients(graph: Graph) -> None:
    """to_executorch cannot write a value that requires gradients back into a buffer."""
    for node in graph.find_nodes(op="placeholder"):
        if getattr(node.meta.get("val"), "requires_grad", False):
            node.meta["val"] = node.meta["val"].detach()


def let_planner_order_strides(outside: list[Node], graph_nodes: Iterable[Node]) -> None:
    """Memory planning cannot order the strides of a tensor whose inner size may be 0.

    So the size's `>= 0` assertion becomes `>= 1`, or `>= 2` if a dynamic axis follows. Every
    rewrite and claim is made by now, and assertions are not emitted, so 0 and 1 still arrive.
    """
    planned = [t for node in outside for n in (node, *node.all_input_nodes) for t in fx.tensors(n)]
    least: dict[Any, int] = {}
    for shape in {tuple(map(size_of, tensor.shape)) for tensor in planned}:
        for dim in range(1, len(shape)):
            needed = 2 if dynamic_count(shape[dim + 1 :]) else 1
            for symbol in data_symbols([shape[dim]]):
                least[symbol] = max(needed, least.get(symbol, 0))
    for node in graph_nodes if least else ():
        if node.target is operator.ge and node.args[1] in (0, 1) and isinstance(node.args[0], Node):
            asserted = all(fx.base_name(user) == "_assert_scalar" for user in node.users)
            if asserted and (size := size_of(node.args[0].meta["val"])) in least:
                node.update_arg(1, least[size])
