"""From exported programs to a finished file, step by step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.partitioner import Partitioner
from rich.filesize import decimal
from torch.export import ExportedProgram

from xnnconfigs.compat.edge import to_edge_quickly
from xnnconfigs.compat.segments import file_size, share_constants
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.core.refusal import Cause
from xnnconfigs.lowering.job import Job, require_program
from xnnconfigs.lowering.memory.settings import merged
from xnnconfigs.lowering.memory.writes import write_state_in_place
from xnnconfigs.lowering.options import Options
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner, job_of, start_job
from xnnconfigs.lowering.serialize.loading import SEAL_BYTES
from xnnconfigs.report import footprint

Programs = ExportedProgram | Mapping[str, ExportedProgram]
Progress = Callable[[str], object]
_SIZE_MARGIN = 1.1


def by_method(program: Programs) -> dict[str, ExportedProgram]:
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    for method in programs.values():
        require_program(method)
    return programs


@dataclass(frozen=True)
class Lowered:
    manager: ExecutorchProgramManager
    job: Job


@dataclass(frozen=True)
class Pipeline:
    programs: Mapping[str, ExportedProgram]
    partitioner: ExtendedXnnpackPartitioner
    constant_methods: dict[str, Any] | None = None
    backend_config: ExecutorchBackendConfig | None = None
    progress: Progress = lambda step: None
    options: Options | None = None
    """In place of the partitioner's own."""
    holds_out_samples: bool = True
    earlier_partitioners: Sequence[Partitioner] = ()
    generate_etrecord: bool = False
    reserved_bytes: int = 0

    def run(self) -> Lowered:
        manager = self.planned(self.delegated())
        job, size = job_of(self.partitioner), file_size(manager)
        max_size = job.options.request.recipe.max_size
        if not max_size or size <= max_size:
            return Lowered(manager, job)
        if not job.plan.upgraded_bytes:
            raise InputError(
                f"max_size is {decimal(max_size)}, and with these settings the file takes "
                f"{size:,} bytes."
            )
        self.progress("lowering again, since the file came out too large")
        unforeseen = round((size - job.plan.estimated_bytes) * _SIZE_MARGIN)
        del manager, job
        return replace(self, reserved_bytes=self.reserved_bytes + unforeseen).run()

    def delegated(self) -> EdgeProgramManager:
        job = start_job(self.partitioner, self.options, self.holds_out_samples, self.progress)
        job.plan.reserved_bytes = self.reserved_bytes
        config = EdgeCompileConfig(_check_ir_validity=False)
        keep_whole = any(map(job.needs_ops_kept_whole, self.programs.values()))
        keep_whole = keep_whole or bool(self.earlier_partitioners)
        self.progress("rewriting")
        prepared = job.prepare_together(self.programs, keep_whole, self.earlier_partitioners)
        if keep_whole:
            self.progress("partitioning and serializing")
            return to_edge_transform_and_lower(
                prepared,
                None,
                [*self.earlier_partitioners, self.partitioner],
                self.constant_methods,
                config,
                self.generate_etrecord,
            )
        self.progress("converting to the edge dialect")
        if self.generate_etrecord:
            edge = to_edge(prepared, self.constant_methods, config, True)
        else:
            edge = to_edge_quickly(prepared, self.constant_methods, config)
        self.progress("partitioning and serializing")
        return edge.to_backend(self.partitioner)

    def planned(self, edge: EdgeProgramManager) -> ExecutorchProgramManager:
        report = self.partitioner.report
        for leftover in report.leftovers:
            if leftover.cause is Cause.UNBOUNDED_SIZE:
                problem = f"{leftover.reason}. {leftover.advice}"
                raise LoweringError(f"Cannot plan {leftover.op}: {problem}")
        self.progress("planning memory and writing")
        methods = {name: edge.exported_program(name) for name in sorted(edge.methods)}
        _check_shared_state(methods)
        for method in methods.values():
            write_state_in_place(method)
        stateful = any(method.graph_signature.buffers_to_mutate for method in methods.values())
        config = merged(self.backend_config, share_buffers=stateful and len(methods) > 1)
        manager = edge.to_executorch(config)
        share_constants(manager, trailer=SEAL_BYTES)
        report.footprint = footprint.of(manager)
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
