"""Finds the calls that the partitioners before ours will take, by a lowering on trial."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core import marks

_NAME = marks.Mark[str]("xnnconfigs.name")


class _OnTrial(Partitioner):
    """Notes what another partitioner tags, and delegates nothing."""

    def __init__(self, inner: Partitioner, taken: set[str | None]) -> None:
        super().__init__()
        self._inner, self._taken = inner, taken

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        return self._inner.transform_for_pre_decomposition(program)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        return self._inner.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        tagged = self._inner.partition(exported_program).tagged_exported_program
        for node in (node for graph in fx.graphs(tagged) for node in graph.nodes):
            if node.meta.pop("delegation_tag", None):
                self._taken.add(_NAME.of(node))
        raise _Done


class _Done(Exception):
    """Ends a trial before anything is compiled."""


def reserve(program: ExportedProgram, earlier: Sequence[Partitioner]) -> None:
    """Marks each call of our own copy of a program, if one of them takes a part of it."""
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    taken: set[str | None] = set()
    for node in calls:
        _NAME.put(node, node.name)
    for partitioner in earlier:
        config = EdgeCompileConfig(_check_ir_validity=False)
        with suppress(_Done):
            to_edge_transform_and_lower(program, None, [_OnTrial(partitioner, taken)], None, config)
    for node in calls:
        if node.name in taken:
            marks.RESERVED.put(node, True)
