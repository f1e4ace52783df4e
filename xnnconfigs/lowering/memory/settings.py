"""Merges our backend settings into the user's."""

from dataclasses import replace

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.lowering.memory.prefixes import PrefixSharingPlanner


def merged(given: ExecutorchBackendConfig | None, share_buffers: bool) -> ExecutorchBackendConfig:
    """Our planner takes over the settings of a plain one. Any other kind is the user's to keep."""
    config = given or ExecutorchBackendConfig()
    theirs = config.memory_planning_pass
    if type(theirs) is not MemoryPlanningPass:
        return config
    ours = PrefixSharingPlanner(
        memory_planning_algo=theirs.memory_planning_algo,
        alloc_graph_input=theirs.alloc_graph_input,
        alloc_graph_output=theirs.alloc_graph_output,
        alloc_mutable_buffers=theirs.alloc_mutable_buffers,
        share_mutable_buffers=share_buffers or theirs.share_mutable_buffers,
        alignment=theirs.alignment,
    )
    return replace(config, memory_planning_pass=ours)
