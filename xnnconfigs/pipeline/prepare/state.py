"""Readies mutable buffers for ExecuTorch, which writes them back one after the other."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants, stored
from xnnconfigs.compat.names import OpOverload, schema_of
from xnnconfigs.core import marks
from xnnconfigs.core.errors import LoweringError
from xnnconfigs.pipeline.prepare.workspace import Workspace

aten = torch.ops.aten


def set_results_apart(space: Workspace) -> None:
    """Copies each result that may share its memory with state, or with another state's result.

    Else `a, b = b, a` reads what it has just written, and so does a caller given the old `a`.
    """
    state, results = space.constants.state, fx.results(space.graph)
    specs = space.program.graph_signature.output_specs
    finals: set[Node] = set()
    for index, (spec, result) in enumerate(zip(specs, results, strict=True)):
        if not isinstance(result, Node) or not fx.dtype(result):
            continue
        base, is_state = _base(result), spec.kind != OutputKind.USER_OUTPUT
        is_unchanged = is_state and state.get(result) == spec.target
        borrowed = is_state and (base.op == "placeholder" or base in finals)
        if is_state:
            finals.add(base)
        if (base in state or borrowed) and not is_unchanged:
            results[index] = _copy(space, result)
    space.graph.output_node().args = (tuple(results),)


def require_results_apart(program: ExportedProgram) -> None:
    """For a program that no rewrite has seen, since a partitioner cannot add the copy."""
    constants = Constants(program)
    changed = {state for state, final in constants.finals.items() if final is not state}
    overwritten: set[str | None] = set()
    for spec, result in zip(
        program.graph_signature.output_specs, fx.results(program.graph), strict=True
    ):
        while fx.op(result) is aten.view_copy.default:  # ExecuTorch makes it a view.
            result = result.all_input_nodes[0]
        if result in changed and (name := constants.state[result]) in overwritten:
            raise LoweringError(
                f"ExecuTorch would overwrite {name!r} before it has passed on the old value. "
                "Call the partitioner's prepare() before to_edge, or use xnnconfigs.lower."
            )
        overwritten.add(spec.target)


def note_zero_buffers(space: Workspace) -> None:
    for node, name in space.constants.state.items():
        if space.specs[node].kind != InputKind.USER_INPUT:
            marks.STARTS_AT_ZERO.put(node, not stored(space.program, name).any())


def _base(node: Node) -> Node:
    """The tensor that a node is a view of."""
    while isinstance(op := fx.op(node), OpOverload) and fx.dtype(node):
        if not schema_of(op).returns[0].alias_info:
            break
        node = node.all_input_nodes[0]
    return node


def _copy(space: Workspace, node: Node) -> Node:
    space.anchor = node.next
    while space.anchor.op == "placeholder":
        space.anchor = space.anchor.next
    layout = {"memory_format": torch.contiguous_format}
    return space.add_call(aten.clone.default, (node,), layout)
