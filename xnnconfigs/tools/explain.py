"""Makes the reports that `xnnconfigs explain` prints."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from xnnconfigs.errors import InputError
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.pipeline import delegated, planned
from xnnconfigs.report.model import Report
from xnnconfigs.report.stock import explain_stock
from xnnconfigs.tools.inputs import example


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
    lowered: list[tuple[Report, Any, Callable[[], Any]]] = []
    if ours:
        partitioner = ExtendedXnnpackPartitioner(**options)
        edge = delegated(program, partitioner, progress=say)
        lowered.append((partitioner.report, edge, lambda: planned(edge, partitioner)))
    if stock:
        say("partitioning as stock does")
        report, stock_edge = explain_stock(program, serialize=profile)
        lowered.append((report, stock_edge, lambda: stock_edge.to_executorch()))
    for report, program_edge, finish in lowered if profile else ():
        from xnnconfigs.tools.profile import measure  # Its imports are slow.

        say(f"profiling {report.partitioner}")
        measure(report, program_edge, finish, inputs or [])
    return [report for report, *_ in lowered]
