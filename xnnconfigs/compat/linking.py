"""Puts linked methods in the place of their regions, in a program that ExecuTorch has emitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, schema
from executorch.exir._serialize._serialize import serialize_for_executorch
from executorch.extension import pytree
from torch.utils._pytree import TreeSpec


@dataclass(frozen=True)
class Replacement:
    plan: schema.ExecutionPlan
    regions: Sequence[str]
    origins: Mapping[int, tuple[str, int]]  # The region and the instruction that each came from.
    in_spec: TreeSpec


def replace_regions(
    manager: ExecutorchProgramManager,
    methods: Mapping[str, Replacement],
    config: ExecutorchBackendConfig,
) -> None:
    """A method's `exported_program` is then its last region's, with the others as submodules."""
    emitted, programs = manager._emitter_output, manager._execution_programs
    regions = {region for method in methods.values() for region in method.regions}
    plans = [plan for plan in emitted.program.execution_plan if plan.name not in regions]
    emitted.program.execution_plan = [*map(_with_structure, methods.values()), *plans]
    maps: list[Any] = [
        emitted.debug_handle_map,
        emitted.method_to_delegate_debug_id_map,
        emitted.instruction_id_to_num_outs_map,
    ]
    for by_method in maps:
        old = {region: by_method.pop(region) for region in regions}
        for name, method in methods.items():
            origins = method.origins.items()
            by_method[name] = {at: old[r][own] for at, (r, own) in origins if own in old[r]}
    parts = {region: programs.pop(region) for region in regions}
    for name, method in methods.items():
        last = programs[name] = parts[method.regions[-1]]
        for number, region in enumerate(dict.fromkeys(method.regions)):
            if parts[region] is not last:
                last.graph_module.add_module(f"region_{number}", parts[region].graph_module)
    manager._pte_data, manager._tensor_data = serialize_for_executorch(
        emitted, config, manager._data_serializer, manager._named_data
    )


def _with_structure(method: Replacement) -> schema.ExecutionPlan:
    """As ExecuTorch's emitter records how the inputs are nested."""
    tree = method.in_spec.unflatten([0] * method.in_spec.num_leaves)
    encoded = pytree.tree_flatten(tree)[1].to_str()
    structure = replace(method.plan.container_meta_type, encoded_inp_str=encoded)
    return replace(method.plan, container_meta_type=structure)
