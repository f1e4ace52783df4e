"""From exported programs to a finished file, step by step."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from rich.filesize import decimal
from torch.export import ExportedProgram

from xnnconfigs.compat.edge import to_edge_quickly
from xnnconfigs.compat.messages import without_false_alarms
from xnnconfigs.compat.names import GuardOnDataDependentSymNode
from xnnconfigs.compat.segments import add_named_data, file_size, share_constants
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.refusal import Cause
from xnnconfigs.core.routine import regions_of
from xnnconfigs.pipeline.job import Job, JobPartitioner
from xnnconfigs.pipeline.link.methods import link_methods
from xnnconfigs.pipeline.memory import settings
from xnnconfigs.pipeline.memory.writes import write_state_in_place
from xnnconfigs.pipeline.outline.outliner import Outliner
from xnnconfigs.pipeline.request import LoweringRequest
from xnnconfigs.pipeline.serialize.loading import SEAL_BYTES
from xnnconfigs.pipeline.signatures import signatures_of
from xnnconfigs.quantization.mixed_precision.budget import Budget
from xnnconfigs.report import footprint, text
from xnnconfigs.runtime import manifest, signature

_SIZE_MARGIN = 1.1


@dataclass(frozen=True)
class Prepared:
    job: Job
    programs: dict[str, ExportedProgram]
    keeps_whole: bool  # Some ops must reach a partitioner before they are decomposed.


@dataclass(frozen=True)
class Delegated:
    job: Job
    edge: EdgeProgramManager


class BuiltFile(NamedTuple):
    manager: ExecutorchProgramManager
    job: Job


def build(request: LoweringRequest, start: Delegated | None = None) -> BuiltFile:
    """All steps, and again if the file comes out over `max_size`."""
    max_size, reserved = request.options.settings.quantization.max_size, 0
    while True:
        start = start or delegate(request, prepare(request, reserved))
        job, manager = start.job, finish(request, start)
        size = file_size(manager)
        if not max_size or size <= max_size:
            return BuiltFile(manager, job)
        if not job.plan.upgraded_bytes:
            raise InputError(
                f"max_size is {decimal(max_size)}, and with these settings the file takes "
                f"{size:,} bytes."
            )
        request.progress("lowering again, since the file came out too large")
        reserved += round((size - job.plan.estimated_bytes) * _SIZE_MARGIN)
        start = None
        del job, manager


@torch_defaults()
def prepare(request: LoweringRequest, reserved_bytes: int = 0) -> Prepared:
    """Runs the rewrites on a copy of all methods."""
    budget = Budget(request.options.settings.quantization.max_size, True, reserved_bytes)
    outliner = Outliner(_obstacle_to_linking(request), dict(request.linking.routines))
    job = Job(request.options, request.progress, budget, outliner, request.linking)
    request.publish(job.report)
    request.progress("rewriting")
    earlier = request.earlier_partitioners
    keeps_whole = bool(earlier) or any(map(job.needs_ops_kept_whole, request.programs.values()))
    may_share = settings.shares_buffers(request.backend_config)
    programs = job.prepare_together(
        request.programs, request.methods, keeps_whole, earlier, may_share
    )
    return Prepared(job, programs, keeps_whole)


def _obstacle_to_linking(request: LoweringRequest) -> str:
    if request.generate_etrecord:
        return "an ETRecord needs each method to be one graph"
    if not settings.can_link(request.backend_config):
        return "linking their regions needs a plain MemoryPlanningPass that allocates the buffers"
    return ""


@torch_defaults()
@without_false_alarms()
def delegate(request: LoweringRequest, start: Prepared) -> Delegated:
    """Converts to the edge dialect, partitions, and serializes each delegate."""
    ours, constants = JobPartitioner(start.job), request.constant_methods
    if request.manifest:
        constants = (constants or {}) | {manifest.METHOD: request.manifest(None)}
    if start.keeps_whole:
        request.progress("partitioning and serializing")
        partitioners = [*request.earlier_partitioners, ours]
        edge = to_edge_transform_and_lower(
            start.programs, None, partitioners, constants, edge_config(), request.generate_etrecord
        )
        return Delegated(start.job, edge)
    request.progress("converting to the edge dialect")
    edge = to_edge_quickly(start.programs, constants, edge_config(), request.generate_etrecord)
    request.progress("partitioning and serializing")
    return Delegated(start.job, edge.to_backend(ours))


def edge_config() -> EdgeCompileConfig:
    return EdgeCompileConfig(_check_ir_validity=False)


@torch_defaults()
def finish(request: LoweringRequest, start: Delegated) -> ExecutorchProgramManager:
    """Plans memory, and emits the file."""
    report, edge = start.job.report, start.edge
    for leftover in report.leftovers:
        if leftover.cause is Cause.UNBOUNDED_SIZE:
            problem = f"{leftover.reason}. {leftover.advice}"
            raise LoweringError(f"Cannot plan {leftover.op}: {problem}")
    text.require_kernels(report.leftovers)
    text.warn_of_missing_kernels(report.leftovers)
    request.progress("planning memory and writing")
    methods = {name: edge.exported_program(name) for name in sorted(edge.methods)}
    _check_shared_state(methods)
    for method in methods.values():
        write_state_in_place(method)
    is_stateful = any(method.graph_signature.buffers_to_mutate for method in methods.values())
    config = settings.merged(request.backend_config, is_stateful and len(methods) > 1)
    routines = start.job.outliner.routines
    called = {region for name in routines for region in regions_of(name, routines)}
    described = json.dumps(signature.to_dict(signatures_of(request)))
    add_named_data(edge, signature.KEY, described.encode())
    try:
        manager = edge.to_executorch(settings.for_regions(config, methods, called))
    except GuardOnDataDependentSymNode as error:
        raise LoweringError(
            "Cannot plan a tensor with a dynamic size beside one that depends on the data. "
            "Promise that the second is at least 2, with torch._check, or fix the first."
        ) from error
    programs = {name: manager.exported_program(name) for name in methods}
    if routines:
        linked = [name for name in request.methods if name in routines or name in called]
        link_methods(manager, linked, routines, request.programs, config)
    share_constants(manager, trailer=SEAL_BYTES)
    report.footprint = footprint.of(manager, programs.values())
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
