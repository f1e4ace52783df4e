"""From an exported program to a .pte in one call."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge,
    to_edge_transform_and_lower,
)
from torch.export import ExportedProgram

from xnnconfigs.compat.segments import share_constants
from xnnconfigs.core.errors import LoweringError
from xnnconfigs.core.refusal import Cause
from xnnconfigs.job import require_program
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.plan.prefixes import PrefixSharingPlanner
from xnnconfigs.plan.settings import merged
from xnnconfigs.plan.writes import write_state_in_place
from xnnconfigs.report import footprint
from xnnconfigs.serialize.loading import SEAL_BYTES

if TYPE_CHECKING:
    from executorch.export import ExportRecipe, QuantizationRecipe

Programs = ExportedProgram | Mapping[str, ExportedProgram]
Progress = Callable[[str], object]


def lower(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner | None = None,
    *,
    constant_methods: dict[str, Any] | None = None,
    progress: Progress = lambda step: None,
    backend_config: ExecutorchBackendConfig | None = None,
    **options: Any,
) -> ExecutorchProgramManager:
    """Lowers a program, or one for each method, with the fastest settings.

    Returns ExecuTorch's ExecutorchProgramManager, whose `buffer` is the .pte. `options` go to a
    new partitioner; pass one of your own to read its report. Methods share mutable buffers
    of the same name. Our settings are merged into `backend_config`.
    """
    if partitioner and options:
        raise TypeError("Pass a partitioner, or the options for one, but not both.")
    partitioner = partitioner or ExtendedXnnpackPartitioner(**options)
    edge = delegated(program, partitioner, constant_methods, progress)
    progress("planning memory and writing")
    return planned(edge, partitioner, backend_config)


def recipe(quantization: "QuantizationRecipe | None" = None, **options: Any) -> "ExportRecipe":
    """An ExportRecipe for executorch.export.export, with an optional QuantizationRecipe."""
    from executorch.export import ExportRecipe, LoweringRecipe

    return ExportRecipe(
        name="xnnconfigs",
        quantization_recipe=quantization,
        lowering_recipe=LoweringRecipe(
            partitioners=[ExtendedXnnpackPartitioner(**options)],
            edge_manager_transform_passes=[_write_in_place_later],
        ),
        executorch_backend_config=ExecutorchBackendConfig(
            memory_planning_pass=PrefixSharingPlanner()
        ),
    )


def _write_in_place_later(edge: EdgeProgramManager) -> list[object]:
    for name in edge.methods:
        write_state_in_place(edge.exported_program(name))
    return []


def delegated(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner,
    constant_methods: dict[str, Any] | None = None,
    progress: Progress = lambda step: None,
) -> EdgeProgramManager:
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    for method in programs.values():
        require_program(method)
    job, config = partitioner.new_job(is_lower=True), EdgeCompileConfig(_check_ir_validity=False)
    keep_whole = any(map(job.needs_ops_kept_whole, programs.values()))
    progress("rewriting")
    prepared = job.prepare_together(programs, keep_whole)
    if keep_whole:
        progress("partitioning and serializing")
        return to_edge_transform_and_lower(prepared, None, [partitioner], constant_methods, config)
    progress("converting to the edge dialect")
    edge = to_edge(prepared, constant_methods, config)
    progress("partitioning and serializing")
    return edge.to_backend(partitioner)


def planned(
    edge: EdgeProgramManager,
    partitioner: ExtendedXnnpackPartitioner,
    config: ExecutorchBackendConfig | None = None,
) -> ExecutorchProgramManager:
    for leftover in partitioner.report.leftovers:
        if leftover.cause is Cause.UNBOUNDED_SIZE:
            raise LoweringError(f"Cannot plan {leftover.op}: {leftover.reason}. {leftover.advice}")
    methods = [edge.exported_program(name) for name in edge.methods]
    _check_shared_state({name: edge.exported_program(name) for name in sorted(edge.methods)})
    for method in methods:
        write_state_in_place(method)
    stateful = any(method.graph_signature.buffers_to_mutate for method in methods)
    manager = edge.to_executorch(merged(config, share_buffers=stateful and len(methods) > 1))
    share_constants(manager, trailer=SEAL_BYTES)
    partitioner.report.footprint = footprint.of(manager)
    return manager


def _check_shared_state(programs: dict[str, ExportedProgram]) -> None:
    written = {n for p in programs.values() for n in p.graph_signature.buffers_to_mutate.values()}
    shapes: dict[str, torch.Size] = {}
    for method, program in programs.items():
        for name, buffer in program.named_buffers():
            if name in written and shapes.setdefault(name, buffer.shape) != buffer.shape:
                raise LoweringError(
                    f"Method {method!r} gives the shared buffer {name!r} another shape."
                )
