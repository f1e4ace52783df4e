"""Makes the reports that `xnnconfigs explain` prints."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.core.errors import InputError, LoweringError, warn
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.pipeline import delegated, planned
from xnnconfigs.report.model import Report
from xnnconfigs.report.quantization import stray_quantization
from xnnconfigs.tools.inputs import example
from xnnconfigs.tools.stock import explain_stock


def reports_on(
    program: ExportedProgram,
    options: dict[str, Any],
    ours: bool,
    stock: bool,
    profile: bool,
    say: Callable[[str], object],
) -> list[Report]:
    inputs = example(program)
    if profile and inputs is None:
        raise InputError("the program has no example inputs, which --profile needs")
    reports = []
    if ours:
        partitioner = ExtendedXnnpackPartitioner(**options)
        try:
            edge = delegated(program, partitioner, progress=say)
        except LoweringError as error:
            if profile or not stray_quantization(partitioner.report.leftovers):
                raise
            warn(str(error))
        reports.append(partitioner.report)
        if profile:
            _profile(partitioner.report, edge, partial(planned, edge, partitioner), inputs, say)
        elif all(n.has_kernel for n in partitioner.report.leftovers):
            say("planning memory")
            with suppress(LoweringError):  # The report names the size that has no bound.
                planned(edge, partitioner)
    if stock:
        say("partitioning as stock does")
        report, stock_edge = explain_stock(program, serialize=profile)
        reports.append(report)
        if stock_edge:
            _profile(report, stock_edge, stock_edge.to_executorch, inputs, say)
    return reports


def _profile(
    report: Report,
    edge: EdgeProgramManager,
    finish: Callable[[], ExecutorchProgramManager],
    inputs: list[Any] | None,
    say: Callable[[str], object],
) -> None:
    from xnnconfigs.tools.profile import measure  # Its imports are slow.

    say(f"profiling {report.partitioner}")
    measure(report, edge, finish, inputs or [])
