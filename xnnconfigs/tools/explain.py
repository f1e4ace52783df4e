"""Makes the reports that `xnnconfigs explain` prints."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.analysis.inputs import example
from xnnconfigs.core.errors import InputError, LoweringError, StrictError, warn
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.lowering.pipeline import Pipeline, by_method
from xnnconfigs.report.model import Report
from xnnconfigs.report.quantization import stray_quantization
from xnnconfigs.runtime.calls import Call
from xnnconfigs.tools.stock import explain_stock


@dataclass
class Explained:
    reports: list[Report] = field(default_factory=list)
    failed_gate: StrictError | None = None


def explained(
    program: ExportedProgram,
    partitioner: ExtendedXnnpackPartitioner | None,
    stock: bool,
    profile: bool,
    say: Callable[[str], object],
) -> Explained:
    inputs = example(program)
    if profile and inputs is None:
        raise InputError("the program has no example inputs, which --profile needs")
    found = Explained()
    if partitioner:
        try:
            _lower(Pipeline(by_method(program), partitioner, progress=say), profile, inputs)
        except StrictError as error:
            found.failed_gate = error
        found.reports.append(partitioner.report)
    if stock:
        say("partitioning as stock does")
        report, stock_edge = explain_stock(program, serialize=profile)
        found.reports.append(report)
        if stock_edge:
            _profile(report, stock_edge, stock_edge.to_executorch, inputs, say)
    return found


def _lower(pipeline: Pipeline, profile: bool, inputs: list[Any] | None) -> None:
    try:
        edge = pipeline.delegated()
    except LoweringError as error:
        if profile or not stray_quantization(pipeline.partitioner.report.leftovers):
            raise
        warn(str(error))
        return
    report = pipeline.partitioner.report
    if profile:
        _profile(report, edge, partial(pipeline.planned, edge), inputs, pipeline.progress)
    elif all(leftover.has_kernel for leftover in report.leftovers):
        with suppress(LoweringError):  # The report names the size that has no bound.
            pipeline.planned(edge)


def _profile(
    report: Report,
    edge: EdgeProgramManager,
    finish: Callable[[], ExecutorchProgramManager],
    inputs: list[Any] | None,
    say: Callable[[str], object],
) -> None:
    from xnnconfigs.checking.profile import measure  # Its imports are slow.

    say(f"profiling {report.partitioner}")
    measure(report, edge, finish, [Call(inputs or [])])
