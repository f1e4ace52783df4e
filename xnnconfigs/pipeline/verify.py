"""Gives a lowering's file to the checker, and finds what is to blame if it fails."""

import warnings
from dataclasses import replace

from xnnconfigs.checking import difference
from xnnconfigs.checking.accuracy.blame import with_blame
from xnnconfigs.checking.checker import Checker, Stages
from xnnconfigs.checking.culprit import culprit_of
from xnnconfigs.checking.inputs.trials import TrialBuilder
from xnnconfigs.checking.verdict import Check, Outcome, Verdict
from xnnconfigs.core.config import TechniqueConfig
from xnnconfigs.core.errors import InputError, LoweringError, LoweringWarning, warn
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.progress import silent
from xnnconfigs.core.split import Split
from xnnconfigs.pipeline import build
from xnnconfigs.pipeline.job import Job
from xnnconfigs.pipeline.prepare.quantizing import follows_plan
from xnnconfigs.pipeline.request import LoweringRequest
from xnnconfigs.pipeline.write import temporary_files
from xnnconfigs.report.model import Checked
from xnnconfigs.runtime import pte
from xnnconfigs.runtime.calls import Files
from xnnconfigs.runtime.host import Host

_NO_INPUTS = "the program has no example inputs that it can be checked on, and there are no samples"


def verdict_on(request: LoweringRequest, job: Job, files: Files, host: Host) -> Verdict:
    request.progress("checking against eager")
    checker, skipped = _checker(request, job.stages, job, host, request.options.is_lossy)
    verdict = Verdict(why_not_measured=_NO_INPUTS)
    if checker.trials:
        verdict = checker.verdict(job.stages, files)
    if verdict.fault:
        verdict = replace(verdict, culprit=_config_at_fault(request, job, checker))
    return _concluded(request, job, replace(verdict, checks=verdict.checks + skipped))


@torch_defaults()
def verdict_on_earlier(request: LoweringRequest, files: Files) -> Verdict:
    """For a file that was written before. Without `quantize`, the file says if it is quantized."""
    job = build.prepare(request).job
    request.progress("checking against eager")
    by_loss = not job.stages.quantized and pte.has_narrow_weights(files.program.read_bytes())
    by_loss = by_loss and not job.has_narrow_weights
    settings = request.options.settings
    if not (by_loss or job.stages.quantized) and (
        settings.samples or settings.quantization.max_loss
    ):
        raise InputError("calibration and max_loss are for a quantized file, and this is none.")
    if by_loss and request.checks.tolerance is not None:
        raise InputError("A quantized file is judged by its loss, so pass max_loss, not tolerance.")
    with Host() as host:
        checker, skipped = _checker(
            request, job.stages, job, host, by_loss or request.options.is_lossy
        )
        if by_loss:
            verdict = checker.verdict_by_loss(job.stages.exported, files)
        else:
            verdict = checker.verdict(job.stages, files)
    size, most = files.program.stat().st_size, settings.quantization.max_size
    if most and size > most:
        skipped.append(Check("size", "mismatch", f"{size:,} bytes are over max_size"))
    return _concluded(request, job, replace(verdict, checks=verdict.checks + skipped), by_loss)


@torch_defaults()
def verdict_without_file(request: LoweringRequest, job: Job, stages: Stages) -> Verdict:
    """For a flow in which ExecuTorch makes the file. The quantized model is measured in eager."""
    with Host() as unused:
        checker, _ = _checker(request, stages, job, unused, is_quantized=True)
    why = "this flow makes no file to run; xnnconfigs.lower and verify do"
    return _concluded(
        request, job, Verdict(accuracy=checker.accuracy_in_eager(stages), why_not_measured=why)
    )


def record(verdict: Verdict, job: Job) -> None:
    accuracy = verdict.accuracy.to_dict() if verdict.accuracy else None
    job.report.check = Checked(verdict.outcome, verdict.why_not_measured, verdict.lines, accuracy)


def require_right(verdict: Verdict, is_expected: bool = True) -> None:
    """Raises for a file that failed, and warns if a check that `is_expected` could not be made."""
    verdict.require()
    if is_expected and verdict.outcome is Outcome.NOT_MEASURED:
        warn(f"Could not check the file: {verdict.why_not_measured}.")


def aside(request: LoweringRequest) -> LoweringRequest:
    """For a further lowering, of which the user sees nothing."""
    return replace(
        request,
        generate_etrecord=False,
        destination=None,
        progress=silent,
        publish=lambda report: None,
    )


def _checker(
    request: LoweringRequest, stages: Stages, job: Job, host: Host, is_quantized: bool
) -> tuple[Checker, list[Check]]:
    """Returns the checker, and the calls that had to be skipped."""
    checks, settings = request.checks, request.options.settings
    trials = TrialBuilder(request.programs, stages.exported, is_quantized, not checks.cpu)
    if settings.samples.holds_out:
        are_named = bool(job.stages.exported)  # ExecuTorch's flows do not say the method.
        for name, program in request.programs.items():
            if name in request.linking.hidden:
                continue
            is_stateful = stages.exported[name].is_stateful
            split = settings.samples.split_for(program, name if are_named else None, is_stateful)
            if not stages.quantized:  # None of them has calibrated an earlier file.
                split = Split(
                    [], sorted(split.calibration + split.held_out, key=lambda s: s.number)
                )
            trials.add_samples(name, split)
    if not checks.reference and (checks.effort or not trials.accepted):
        trials.add_calls(checks.inputs)
    if checks.effort:
        trials.add_walk(job.thresholds, checks.effort)
    if not checks.reference:
        trials.note_branches_not_taken()
    limits = settings.quantization.max_loss, checks.tolerance
    loose = difference.QUANTIZED if settings.has_half_math else None  # Arm sums in float16.
    found = Checker(host, trials.accepted, trials.basis, *limits, loose, checks.cpu)
    if reference := checks.reference:
        samples = [replace(trial, is_checked=False) for trial in trials.accepted]
        found = replace(
            found,
            trials=[*reference.trials, *samples],
            basis=trials.basis if samples else reference.basis,
            float_tolerance=loose or reference.tolerance,
        )
    return found, trials.skipped


def _concluded(
    request: LoweringRequest, job: Job, verdict: Verdict, by_loss: bool = False
) -> Verdict:
    accuracy = verdict.accuracy
    if accuracy and not by_loss and (accuracy.is_over_limit or request.checks.blames):
        selection = request.options.selection
        techniques = (c for c in selection.configs if isinstance(c, TechniqueConfig) and c.default)
        off = [config.name for config in techniques if not selection.is_on(config)]
        return replace(verdict, accuracy=with_blame(accuracy, job.plan, off, request.progress))
    if accuracy or verdict.fault or not (by_loss or request.options.is_lossy):
        return verdict
    why = "there are no inputs, or no outputs that can be compared with the float model's"
    if request.options.settings.quantization.max_loss:
        raise InputError(f"max_loss cannot be measured, since {why}. Give calibration samples.")
    return replace(verdict, why_not_measured=why)


def _config_at_fault(request: LoweringRequest, job: Job, checker: Checker) -> str | None:
    checker = replace(checker, trials=[trial for trial in checker.trials if trial.is_checked])
    if request.checks.reference and (
        fault := Verdict(checker.agreement_of(job.stages.exported)).fault
    ):
        raise LoweringError(
            f"the traced model differs from eager PyTorch on {fault.label}: {fault.detail}. "
            "Its algorithm may depend on its input's size, so try a smaller --capacity, or a "
            "fixed --image-size."
        )

    def cures(off: list[str]) -> bool:
        request.progress(f"lowering and running with {len(off)} configs off")
        try:
            with warnings.catch_warnings(action="ignore", category=LoweringWarning):
                other = replace(aside(request), options=request.options.without(off))
                manager, new = build.build(other)
                with temporary_files(manager) as files:
                    checks = checker.verdict(new.stages, files).checks
        except Exception:  # Some programs do not lower at all without a config.
            return False
        return all(check.status == "ok" for check in checks)

    configs = request.options.selection.configs
    needed = [c.name for c in configs if follows_plan(c) and request.options.is_lossy]
    return culprit_of(configs, job.report.fired, needed, cures)
