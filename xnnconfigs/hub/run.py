"""The steps of one export."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.checking import difference
from xnnconfigs.checking.accuracy.summary import Basis
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.core.config import names
from xnnconfigs.core.errors import CheckError, InputError, LoweringError
from xnnconfigs.core.files import write_atomically
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.split import Split
from xnnconfigs.hub import describing
from xnnconfigs.hub.checkpoints import tokenizer_files
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.planning import check_before_tracing, load_subject, make_blueprint, real_inputs
from xnnconfigs.hub.request import Exported, ExportRequest
from xnnconfigs.hub.running import llm_runner
from xnnconfigs.hub.task import (
    Blueprint,
    Shortcuts,
    Sizes,
    Subject,
    Task,
)
from xnnconfigs.hub.tasks import Tasks
from xnnconfigs.pipeline import build, run, verify
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import Checks, LoweringRequest, ModelReference, require_a_loss
from xnnconfigs.pipeline.signatures import signatures_of
from xnnconfigs.pipeline.write import Destination, send_weights_out
from xnnconfigs.quantization.calibration.samples import Samples
from xnnconfigs.report.model import Report
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import Call, Files
from xnnconfigs.runtime.host import Host
from xnnconfigs.runtime.manifest import Manifest, path_beside


@dataclass(frozen=True)
class _Export:
    """What all files of one export have in common."""

    request: ExportRequest
    options: Options
    data: CalibrationData
    task: Task
    subject: Subject
    progress: Progress


@torch_defaults()
def export(request: ExportRequest, progress: Progress) -> Exported:
    options = dict(request.options)
    calibration = options.pop("calibration", None)
    if request.destination:
        inputs = getattr(request.model, "name_or_path", request.model), calibration
        request.destination.check(
            *(Path(x) for x in inputs if x and isinstance(x, str | os.PathLike))
        )
    data = CalibrationData.of(calibration)
    checked = Options.of(**options)  # A slip is answered before the long work.
    quantizes, is_short = checked.is_lossy, request.shortcuts.short_audio
    if not is_short:
        require_a_loss(checked)
    if calibration is not None and not (quantizes or is_short):
        raise InputError("calibration gives samples to quantize, so it needs quantize.")
    if request.cpu:
        toolchain.ready(request.cpu)
    task, subject = load_subject(request, Tasks.of(checked.registry), quantizes, progress)
    check_before_tracing(task, replace(subject, shortcuts=request.shortcuts), checked, data)
    shortcuts = _with_draft_loaded(request, checked, quantizes, progress)
    shortcuts = replace(shortcuts, speech=data, max_loss=checked.settings.quantization.max_loss)
    subject = replace(subject, shortcuts=shortcuts)
    progress(f"exporting for {task.name}")
    plan = make_blueprint(partial(task.planned, subject), task, subject)
    _require_little_loss(plan)
    if plan.keeps_float and _formats_all_layers_alike(options.get("quantize")):
        options["keep_float"] = [*names(options.get("keep_float")), *plan.keeps_float]
        options["registry"] = checked.registry
        checked = Options.of(**options)
    job = _Export(request, checked, data, task, subject, progress)
    try:
        return _export_files(job, plan)
    except LoweringError:
        if plan.fallback is None:
            raise
    progress("exporting again, for one fixed size")
    return _export_files(job, make_blueprint(plan.fallback, task, subject))


def _export_files(job: _Export, plan: Blueprint) -> Exported:
    main = job.request.destination
    if not main:
        return _export_file(job, plan, None, None)
    with tokenizer_files.saved(job.subject, plan) as tokenizer:
        result = _export_file(job, plan, main, tokenizer)
        result.weights = main.weights
        result.folder = tokenizer_files.write(tokenizer, main.program)
        for suffix, planner in {} if job.request.one_file else plan.companions.items():
            destination = main.beside(suffix)
            job.progress(f"exporting {destination.program.name}")
            companion = make_blueprint(planner, job.task, job.subject)
            result.files += _export_file(job, companion, destination, tokenizer, suffix).files
    return result


def _require_little_loss(plan: Blueprint) -> None:
    if not plan.accuracy:
        return
    figures = "; ".join(plan.accuracy.lines)
    if plan.accuracy.is_over_limit:
        raise CheckError(
            f"--short-audio is over the loss limit of {plan.accuracy.max_loss:g} {figures}. Give "
            "other clips of speech, raise --max-loss, or leave the option out."
        )
    plan.notes.append(f"The loss of --short-audio alone, {figures}.")


def _formats_all_layers_alike(quantize: object) -> bool:
    return isinstance(quantize, str) or (isinstance(quantize, Mapping) and set(quantize) == {"*"})


def _with_draft_loaded(
    request: ExportRequest, options: Options, stays_mapped: bool, progress: Progress
) -> Shortcuts:
    draft: Any = request.shortcuts.draft
    if draft in (None, "lookup", "none"):
        return request.shortcuts
    other = replace(request, model=draft, task="text-generation", revision=None, sizes=Sizes())
    _, subject = load_subject(other, Tasks.of(options.registry), stays_mapped, progress)
    return replace(request.shortcuts, draft=subject)


def _samples_of(trials: list[Trial]) -> Samples:
    calls = defaultdict(list)
    for each in trials:
        calls[each.call.method].append(tuple(each.call.inputs))
    return Samples(dict(calls), holds_out=False)


def _export_file(
    job: _Export,
    plan: Blueprint,
    destination: Destination | None,
    tokenizer: tokenizer_files.Saved | None,
    companion: str | None = None,
) -> Exported:
    options, data, progress = job.options, job.data, job.progress
    real: Split[Trial] = Split()
    if data.calls is not None:
        options = options.with_samples(Samples.of(data.calls))
    elif options.is_lossy:
        real, settings = real_inputs(plan, options, data, progress), options.settings
        needs_samples = settings.quantization.rounds_inputs or settings.has_half_math
        if needs_samples and real.calibration:
            options = options.with_samples(_samples_of(real.calibration))
    config = ExecutorchBackendConfig()
    if destination and destination.weights:
        config = send_weights_out(plan.programs.values())
    config.memory_planning_pass = MemoryPlanningPass(
        alloc_graph_input=plan.copies_inputs, share_mutable_buffers=plan.has_alternatives
    )
    answers: list[str] = []

    def try_out(files: Files, host: Host) -> None:
        if plan.question and tokenizer and tokenizer.loads_in_cpp:
            host.release()
            progress("asking through ExecuTorch's runner")
            answers.extend(filter(None, [llm_runner.answer(files, tokenizer.alone, plan.question)]))
        if plan.answer and not answers:
            answers.append(plan.answer(_runner(host, files)))

    tolerance = difference.whole_model_tolerance(job.subject.model.dtype)
    trials = sorted([*plan.trials, *real.held_out], key=lambda trial: not trial.is_checked)
    basis = Basis(real.source, real.is_synthetic, real.has_calibrated)
    checks = Checks(
        reference=ModelReference(trials, basis, tolerance),
        cpu=job.request.cpu,
        try_out=try_out,
    )
    wanted = LoweringRequest(
        plan.programs,
        options,
        plan.constants or None,
        config,
        checks=checks,
        linking=plan.linking,
        names=plan.names,
    )
    manifest = replace(
        describing.manifest_of(job.request, job.task, job.subject, plan, tokenizer, companion),
        methods=signatures_of(wanted),
        weights=destination.weights.name if destination and destination.weights else None,
    )

    def measured(verdict: Verdict | None) -> Manifest:
        return (
            replace(manifest, loss=describing.loss_of(verdict.accuracy or plan.accuracy))
            if verdict
            else manifest
        )

    wanted = replace(wanted, manifest=lambda verdict: measured(verdict).to_json())
    result = run.run(replace(wanted, destination=destination, progress=progress))
    result.report.notes += plan.notes
    verify.require_right(result.verdict)
    if job.request.profile:
        progress("profiling")
        _profile(wanted, plan, result.report)
    final, written = measured(result.verdict), destination.paths if destination else []
    if destination and destination.program.is_file():
        text = json.dumps(final.to_dict(), indent=2) + "\n"
        write_atomically(path_beside(destination.program), lambda file: file.write(text.encode()))
    return Exported(
        result.manager,
        result.report,
        result.verdict,
        final,
        plan.usage or describing.usage_of(job.task, final),
        plan.honours,
        "".join(answers),
        written,
    )


def _profile(request: LoweringRequest, plan: Blueprint, report: Report) -> None:
    """On a lowering of its own, since the event tracer needs other debug handles in the file."""
    from xnnconfigs.pipeline.profile import measure

    start = build.delegate(request, build.prepare(request))
    calls = {trial.call.method: trial.call for trial in reversed(plan.trials)}
    finish = partial(build.finish, request, start)
    measure(report, start.edge, finish, list(calls.values()))


def _runner(host: Host, files: Files) -> Callable[[Call], list[Any]]:
    def run(call: Call) -> list[Any]:
        (result,) = host.run(files.program, [call], weights=files.weights, resumes=True)
        if result.outputs is None:
            raise LoweringError(f"the file does not run: {result.error}")
        return result.outputs

    return run
