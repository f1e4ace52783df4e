"""Runs writes to state in place. ExecuTorch's own pass converts every index_put, right or not."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants
from xnnconfigs.compat.names import exir_ops
from xnnconfigs.core import marks

aten = torch.ops.aten


def write_state_in_place(program: ExportedProgram) -> None:
    """Turns index_put into index_put_, where a chain of them leads to the state's final value."""
    for write in writes_in_place(program, program.graph.nodes):
        write.target = exir_ops.edge.aten.index_put_.default
    program.graph_module.recompile()


def writes_in_place(program: ExportedProgram, order: Iterable[Node]) -> list[Node]:
    """The writes that can run in place, if the calls run in this order."""
    position = {node: index for index, node in enumerate([*order, program.graph.output_node()])}
    finals = Constants(program).finals
    return [write for state, final in finals.items() for write in _chain(state, final, position)]


def _chain(state: Node, final: Node, position: dict[Node, int]) -> list[Node]:
    """The writes from `state` to `final`, if each is the last reader of what it overwrites."""
    writes = []
    node = final
    while node is not state:
        if fx.op(node) is not aten.index_put.default or not marks.IN_PLACE.of(node):
            return []
        old, indices, values, *_ = fx.arguments(node).values()
        is_last = max(old.users, key=position.__getitem__) is node
        # A view shares the memory, and may be read after the write.
        is_viewed = any(fx.op(user) is aten.view_copy.default for user in old.users)
        if not is_last or is_viewed or old is values or old in indices:
            return []
        writes.append(node)
        node = old
    return writes
