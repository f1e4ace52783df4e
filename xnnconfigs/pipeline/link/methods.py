"""Links each method of a file that has regions."""

from collections.abc import Iterable, Mapping

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram

from xnnconfigs.compat.linking import Replacement, replace_regions
from xnnconfigs.compat.names import tree_structure
from xnnconfigs.core.routine import Routines, regions_of
from xnnconfigs.pipeline.link.linker import link


def link_methods(
    manager: ExecutorchProgramManager,
    names: Iterable[str],
    routines: Routines,
    exported: Mapping[str, ExportedProgram],
    config: ExecutorchBackendConfig,
) -> None:
    plans = {plan.name: plan for plan in manager.executorch_program.execution_plan}
    planner, replacements = config.memory_planning_pass, {}
    assert isinstance(planner, MemoryPlanningPass)
    for name in sorted(names):
        method = link(name, routines, plans, planner)
        flat = tree_structure(((0,) * len(method.plan.inputs), {}))
        in_spec = exported[name].call_spec.in_spec if name in exported else flat
        origins = {at: (each.region, each.instruction) for at, each in method.origins.items()}
        replacements[name] = Replacement(method.plan, regions_of(name, routines), origins, in_spec)
    replace_regions(manager, replacements, config)
