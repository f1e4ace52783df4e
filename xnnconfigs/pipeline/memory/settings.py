"""Merges our backend settings into the user's."""

from dataclasses import replace

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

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
