"""From an exported program to a .pte in one call."""

from collections.abc import Callable, Mapping
from typing import Any

from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    to_edge,
    to_edge_transform_and_lower,
)
from torch.export import ExportedProgram

from xnnconfigs.errors import LoweringError
from xnnconfigs.memory import PrefixSharingPlanner, write_state_in_place
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.prepare.run import functional_copy
from xnnconfigs.prepare.sharing import share_state
from xnnconfigs.refusal import Cause

Programs = ExportedProgram | Mapping[str, ExportedProgram]


def lower(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner | None = None,
    *,
    constant_methods: dict[str, Any] | None = None,
    progress: Callable[[str], object] = lambda step: None,
    **options: Any,
) -> Any:
    """Lowers a program, or one for each method, with the fastest settings.

    Returns ExecuTorch's ExecutorchProgramManager, whose `buffer` is the .pte. `options` go to a
    new partitioner; pass one of your own to read its report. Methods share mutable buffers
    of the same name.
    """
    if partitioner and options:
        raise TypeError("Pass a partitioner, or the options for one, but not both.")
    partitioner = partitioner or ExtendedXnnpackPartitioner(**options)
    edge = delegated(program, partitioner, constant_methods, progress)
    progress("planning memory and writing")
    return planned(edge, partitioner)


def recipe(quantization: Any = None, **options: Any) -> Any:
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


def _write_in_place_later(edge: Any) -> list[Any]:
    for name in edge.methods:
        write_state_in_place(edge.exported_program(name))
    return []


def delegated(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner,
    constant_methods: dict[str, Any] | None = None,
    progress: Callable[[str], object] = lambda step: None,
) -> Any:
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    if len(programs) > 1 and all(isinstance(p, ExportedProgram) for p in programs.values()):
        programs = {name: functional_copy(method) for name, method in programs.items()}
        share_state(programs)
    config = EdgeCompileConfig(_check_ir_validity=False)
    if any(map(partitioner._needs_ops_kept_whole, programs.values())):
        progress("rewriting, partitioning and serializing")
        return to_edge_transform_and_lower(programs, None, [partitioner], constant_methods, config)
    progress("rewriting")
    prepared = {name: partitioner.prepare(method) for name, method in programs.items()}
    progress("converting to the edge dialect")
    edge = to_edge(prepared, constant_methods, config)
    progress("partitioning and serializing")
    return edge.to_backend(partitioner)


def planned(edge: Any, partitioner: ExtendedXnnpackPartitioner, **settings: Any) -> Any:
    for leftover in partitioner.report.leftovers:
        if leftover.cause is Cause.UNBOUNDED_SIZE:
            raise LoweringError(f"Cannot plan {leftover.op}: {leftover.reason}. {leftover.advice}")
    methods = [edge.exported_program(name) for name in edge.methods]
    _check_shared_state({name: edge.exported_program(name) for name in sorted(edge.methods)})
    for method in methods:
        write_state_in_place(method)
    stateful = any(method.graph_signature.buffers_to_mutate for method in methods)
    planner = PrefixSharingPlanner(share_mutable_buffers=stateful and len(methods) > 1)
    return edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planner, **settings))


def _check_shared_state(programs: dict[str, ExportedProgram]) -> None:
    written = {n for p in programs.values() for n in p.graph_signature.buffers_to_mutate.values()}
    shapes: dict[str, Any] = {}
    for method, program in programs.items():
        for name, buffer in program.named_buffers():
            if name in written and shapes.setdefault(name, buffer.shape) != buffer.shape:
                raise LoweringError(
                    f"Method {method!r} gives the shared buffer {name!r} another shape."
                )
