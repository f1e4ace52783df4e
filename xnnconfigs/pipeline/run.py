"""The one way through: programs and options in; the file, the report and the verdict out."""

from contextlib import suppress
from dataclasses import replace

from xnnconfigs.checking.inputs import draws
from xnnconfigs.checking.verdict import Outcome, Verdict
from xnnconfigs.core import heap
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.pipeline import build, verify
from xnnconfigs.pipeline.build import Delegated
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.pipeline.request import LoweringRequest, LoweringResult
from xnnconfigs.pipeline.write import rewrite_manifest, temporary_files
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.host import Host


class _Withheld(Exception):
    """Leaves a file that failed unwritten."""


@torch_defaults()
def run(request: LoweringRequest, delegated: Delegated | None = None) -> LoweringResult:
    """A file that fails its check is not written. `verdict.require()` raises then.

    With `delegated`, it goes on from there.
    """
    checks, destination = request.checks, request.destination
    is_checked = bool(checks.effort or checks.reference or request.options.is_lossy)
    if checks.cpu:
        request.progress("readying the Arm runtime")
        toolchain.ready(checks.cpu)
    with Host() as host:
        if is_checked and not checks.cpu and not checks.reference:  # A large model needs the room.
            host.start()
        manager, job = build.build(request, delegated)
        report = job.report
        heap.trim()
        verdict = Verdict(why_not_measured="no check was asked for")
        if not is_checked and not destination:
            return LoweringResult(manager, report, verdict)
        staged = destination.staged(manager) if destination else temporary_files(manager)
        with suppress(_Withheld), staged as files:
            if is_checked:
                verdict = _with_fixed_draws(request, verify.verdict_on(request, job, files, host))
                verify.record(verdict, job)
            if verdict.outcome is Outcome.FAILED:
                raise _Withheld
            del job, delegated  # They hold the quantized weights, and a runner needs the room.
            if checks.try_out and verdict.outcome is Outcome.PASSED:
                heap.collect()
                checks.try_out(files, host)
            if request.manifest:
                host.release()  # Windows does not write to a file that is mapped.
                rewrite_manifest(manager, files, request.manifest(verdict))
    return LoweringResult(manager, report, verdict)


def _with_fixed_draws(request: LoweringRequest, verdict: Verdict) -> Verdict:
    """The file draws other numbers than eager, so this checks a copy in which they are fixed."""
    has_draws = any(map(draws.draws_of, request.programs.values()))
    if not has_draws or not request.checks.effort or verdict.outcome is not Outcome.PASSED:
        return verdict
    request.progress("lowering again, with the random draws fixed")
    copies = {name: functional_copy(program) for name, program in request.programs.items()}
    for copy in copies.values():
        draws.fix_draws(copy)
    quiet = replace(verify.aside(request), programs=copies, options=request.options.without(()))
    manager, job = build.build(quiet)
    with Host() as host, temporary_files(manager) as files:
        found = verify.verdict_on(quiet, job, files, host)
    more = [replace(check, label=f"{check.label}, with fixed draws") for check in found.checks]
    return replace(verdict, checks=verdict.checks + more, culprit=found.culprit)
