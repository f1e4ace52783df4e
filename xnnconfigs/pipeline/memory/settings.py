"""Merges our backend settings into the user's."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.pass_base import PassResult
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportGraphSignature
from torch.fx import GraphModule

from xnnconfigs.pipeline.memory.prefixes import PrefixSharingPlanner


def shares_buffers(given: ExecutorchBackendConfig | None) -> bool:
    """Whether the user has asked that methods share their mutable buffers."""
    planner = given and given.memory_planning_pass
    planners = planner.values() if isinstance(planner, dict) else [planner]
    return all(getattr(each, "share_mutable_buffers", False) for each in planners)


def merged(
    given: ExecutorchBackendConfig | None, keeps_state_apart: bool
) -> ExecutorchBackendConfig:
    """Our planner takes over the settings of a plain one. Any other kind is the user's to keep.

    Python's runtime gives all methods one arena, in which they would overwrite each other's state.
    `keeps_state_apart` moves that to an arena of its own.
    """
    config = given or ExecutorchBackendConfig()
    theirs = config.memory_planning_pass
    if type(theirs) is not MemoryPlanningPass:
        return config
    ours = PrefixSharingPlanner(
        memory_planning_algo=theirs.memory_planning_algo,
        alloc_graph_input=theirs.alloc_graph_input,
        alloc_graph_output=theirs.alloc_graph_output,
        alloc_mutable_buffers=theirs.alloc_mutable_buffers,
        share_mutable_buffers=keeps_state_apart or theirs.share_mutable_buffers,
        alignment=theirs.alignment,
    )
    return replace(config, memory_planning_pass=ours)


def can_link(given: ExecutorchBackendConfig | None) -> bool:
    planner = (given or ExecutorchBackendConfig()).memory_planning_pass
    return type(planner) is MemoryPlanningPass and planner.alloc_mutable_buffers


def for_regions(
    config: ExecutorchBackendConfig, programs: Iterable[str], regions: Collection[str]
) -> ExecutorchBackendConfig:
    """A region's inputs and outputs get no memory here, since the linker places them."""
    planner = config.memory_planning_pass
    if not regions:
        return config
    assert isinstance(planner, MemoryPlanningPass)
    by_name: dict[str, Any] = {name: _OneProgram(planner, name in regions) for name in programs}
    # ExecuTorch has each entry place the shared buffers, which must happen only once.
    return replace(config, memory_planning_pass=by_name | {"": planner})


@dataclass(frozen=True)
class _OneProgram:
    planner: MemoryPlanningPass
    is_region: bool

    def run(self, module: GraphModule, signature: ExportGraphSignature) -> PassResult:
        planner = copy.copy(self.planner)  # It shares the records of the buffers.
        if self.is_region:
            planner.alloc_graph_input = planner.alloc_graph_output = False
        return planner.run(module, signature)
