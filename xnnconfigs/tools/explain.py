"""Makes the reports that `xnnconfigs explain` prints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.analysis.inputs import example
from xnnconfigs.core.errors import CheckError, InputError, LoweringError, StrictError, warn
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.refusal import Cause
from xnnconfigs.pipeline import build, run, verify
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import LoweringRequest, by_method, require_a_loss
from xnnconfigs.report.model import Report
from xnnconfigs.report.quantization import stray_quantization
from xnnconfigs.runtime.calls import Call
from xnnconfigs.tools.stock import explain_stock


@dataclass
class Explained:
    reports: list[Report] = field(default_factory=list)
    failed_gate: StrictError | CheckError | None = None


def explain(
    program: ExportedProgram,
    options: Options | None,
    stock: bool,
    profile: bool,
    say: Progress,
) -> Explained:
    inputs = example(program)
    if profile and inputs is None:
        raise InputError("the program has no example inputs, which --profile needs")
    found = Explained()
    if options:
        require_a_loss(options)

        def publish(report: Report) -> None:
            found.reports = [report]

        try:
            request = LoweringRequest(by_method(program), options, progress=say, publish=publish)
            _lower(request, found, profile, inputs)
        except (StrictError, CheckError) as error:
            found.failed_gate = error
    if stock:
        say("partitioning as stock does")
        report, stock_edge = explain_stock(program, serialize=profile)
        found.reports.append(report)
        if stock_edge:
            _profile(report, stock_edge, stock_edge.to_executorch, inputs, say)
    return found


def _lower(
    request: LoweringRequest, found: Explained, profile: bool, inputs: list[Any] | None
) -> None:
    """It goes as far as the program allows, since the report says what is in the way."""
    try:
        start = build.delegate(request, build.prepare(request))
    except LoweringError as error:
        if profile or not stray_quantization(found.reports[0].leftovers):
            raise
        warn(str(error))
        return
    report = start.job.report
    if profile:
        _profile(
            report, start.edge, partial(build.finish, request, start), inputs, request.progress
        )
        if request.options.is_lossy:
            measured = run.run(verify.aside(request))
            report.check = measured.report.check
            measured.verdict.require()
    elif all(n.has_kernel and n.cause is not Cause.UNBOUNDED_SIZE for n in report.leftovers):
        run.run(request, start).verdict.require()


def _profile(
    report: Report,
    edge: EdgeProgramManager,
    finish: Callable[[], ExecutorchProgramManager],
    inputs: list[Any] | None,
    say: Progress,
) -> None:
    from xnnconfigs.pipeline.profile import measure

    say(f"profiling {report.partitioner}")
    measure(report, edge, finish, [Call(inputs or [])])
