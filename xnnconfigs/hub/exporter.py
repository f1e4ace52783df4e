"""The steps of one export."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.checking import difference
from xnnconfigs.checking.accuracy.summary import Basis
from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.core.config import names
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.pipeline import build, run, verify
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import Checks, LoweringRequest, ModelReference, require_a_loss
from xnnconfigs.pipeline.write import Destination, send_weights_out
from xnnconfigs.quantization.calibration.samples import Samples
from xnnconfigs.report.model import Report
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import Call, Files
from xnnconfigs.runtime.host import Host

try:
    from transformers import PreTrainedModel
except ImportError as error:
    raise ImportError('export needs transformers: pip install "xnnconfigs[hub]"') from error

from collections import defaultdict

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import CheckError
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.split import Split
from xnnconfigs.hub.checkpoints import loading, tokenizer_files
from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint, Processor
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.running import llm_runner
from xnnconfigs.hub.task import (
    Blueprint,
    Shortcuts,
    Sizes,
    Subject,
    Task,
    sharing_weights,
    weights_read,
)
from xnnconfigs.hub.tasks import Tasks
from xnnconfigs.hub.trace_errors import trace_failure


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `export`."""

    model: str | os.PathLike[str] | torch.nn.Module
    destination: Destination | None
    task: str | None
    sizes: Sizes
    options: dict[str, Any]
    trust_remote_code: bool = False
    revision: str | None = None
    cpu: str | None = None
    one_file: bool = False
    profile: bool = False
    shortcuts: Shortcuts = field(default_factory=Shortcuts)


@dataclass
class Exported:
    manager: ExecutorchProgramManager
    report: Report
    task: str
    verdict: Verdict
    usage: str
    answer: str = ""
    files: list[Path] = field(default_factory=list)
    weights: Path | None = None
    folder: Path | None = None  # The tokenizer's.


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
    task, subject = _subject(request, Tasks.of(checked.registry), quantizes, progress)
    shortcuts = _with_draft_loaded(request, checked, quantizes, progress)
    shortcuts = replace(shortcuts, speech=data, max_loss=checked.settings.quantization.max_loss)
    subject = replace(subject, shortcuts=shortcuts)
    progress(f"exporting for {task.name}")
    plan = _make_blueprint(partial(task.planned, subject), task, subject)
    _require_little_loss(plan)
    if plan.keeps_float and _formats_all_layers_alike(options.get("quantize")):
        options["keep_float"] = [*names(options.get("keep_float")), *plan.keeps_float]
        options["registry"] = checked.registry
        checked = Options.of(**options)
    one_file = partial(_export_file, request, checked, data, progress, task, subject)
    if not request.destination:
        return one_file(plan, None, None)
    with tokenizer_files.saved(subject, plan) as tokenizer:
        result = one_file(plan, request.destination, tokenizer)
        result.weights = request.destination.weights
        result.folder = tokenizer_files.write(tokenizer, request.destination.program)
    for suffix, planner in {} if request.one_file else plan.companions.items():
        destination = request.destination.beside(suffix)
        progress(f"exporting {destination.program.name}")
        result.files += one_file(_make_blueprint(planner, task, subject), destination, None).files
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


def _subject(
    request: ExportRequest, tasks: Tasks, stays_mapped: bool, progress: Progress
) -> tuple[Task, Subject]:
    task = tasks.named(request.task) if request.task else None
    if isinstance(request.model, PreTrainedModel):
        model = sharing_weights(request.model)
        checkpoint = Checkpoint(model.name_or_path, request.trust_remote_code, request.revision)
        classes = [kind.__name__ for kind in type(model).__mro__]
        loaded: loading.Loaded | None = loading.Loaded(model, task or tasks.fitting(classes))
    elif isinstance(request.model, str | os.PathLike):
        progress("loading the model")
        checkpoint = Checkpoint(
            os.fspath(request.model), request.trust_remote_code, request.revision
        )
        loaded = None
    else:
        kind = type(request.model).__name__
        raise TypeError(f"Expected a name, a folder or a transformers model, not a {kind}.")
    if request.revision and (not checkpoint.name or Path(checkpoint.name).is_dir()):
        raise InputError("a revision is one of a model on the hub, and this is not from there")
    loaded = loaded or loading.load(checkpoint, tasks, task, stays_mapped)
    processor = checkpoint.processor() if checkpoint.name else Processor()
    return loaded.task, Subject(
        loaded.model.eval(),
        processor.loaded,
        request.sizes,
        checkpoint if checkpoint.name else None,
        loaded.missing_weights,
        processor.auto_class,
    )


def _with_draft_loaded(
    request: ExportRequest, options: Options, stays_mapped: bool, progress: Progress
) -> Shortcuts:
    draft: Any = request.shortcuts.draft
    if draft in (None, "lookup", "none"):
        return request.shortcuts
    other = replace(request, model=draft, task="text-generation", revision=None, sizes=Sizes())
    _, subject = _subject(other, Tasks.of(options.registry), stays_mapped, progress)
    return replace(request.shortcuts, draft=subject)


def _make_blueprint(planner: Callable[[], Blueprint], task: Task, subject: Subject) -> Blueprint:
    try:
        with torch.no_grad():
            plan = planner()
    except InputError:
        raise
    except Exception as error:
        kind = type(subject.model).__name__
        raise LoweringError(f"cannot export a {kind}: {trace_failure(error)}") from error
    given = [*subject.sizes.given, *subject.shortcuts.given]
    if unused := [name for name in given if name not in plan.honours]:
        takes = " and ".join(map(_flag, sorted(plan.honours))) or "no sizes"
        raise InputError(
            f"{_flag(unused[0])} does not apply to this model. For {task.name}, it takes {takes}."
        )
    read = set().union(*map(weights_read, plan.programs.values()))
    if random := sorted(read.intersection(subject.missing_weights)):
        raise InputError(
            f"the checkpoint lacks {len(random)} weights that the outputs depend on, such as "
            f"{random[0]}, so they would be random. Is it trained for {task.name}? If it is for "
            "another task, name that with --task."
        )
    return plan


def _flag(size: str) -> str:
    return f"--{size.replace('_', '-')}"


def _real_inputs(
    plan: Blueprint, options: Options, data: CalibrationData, progress: Progress
) -> Split[Trial]:
    if plan.real_inputs is None:
        if data.kinds:
            raise InputError("this task reads no calibration files. Give its methods' inputs.")
        found = Split([], plan.trials, "made-up inputs", is_synthetic=True)
    else:
        wants_many = options.weighs_errors and options.settings.quantization.has_four_bits
        with torch.no_grad():
            found = plan.real_inputs(replace(data, wants_many=wants_many, progress=progress))
    measured = [replace(each, is_checked=False, is_measured=True) for each in found.held_out]
    return replace(found, held_out=measured)


def _samples_of(trials: list[Trial]) -> Samples:
    calls = defaultdict(list)
    for each in trials:
        calls[each.call.method].append(tuple(each.call.inputs))
    return Samples(dict(calls), holds_out=False)


def _export_file(
    request: ExportRequest,
    options: Options,
    data: CalibrationData,
    progress: Progress,
    task: Task,
    subject: Subject,
    plan: Blueprint,
    destination: Destination | None,
    tokenizer: tokenizer_files.Saved | None,
) -> Exported:
    real: Split[Trial] = Split()
    if data.calls is not None:
        options = options.with_samples(Samples.of(data.calls))
    elif options.is_lossy:
        real, settings = _real_inputs(plan, options, data, progress), options.settings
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
            answers.append(llm_runner.answer(files, tokenizer.alone, plan.question))
        elif plan.answer:
            answers.append(plan.answer(_runner(host, files)))

    tolerance = difference.whole_model_tolerance(subject.model.dtype)
    trials = sorted([*plan.trials, *real.held_out], key=lambda trial: not trial.is_checked)
    basis = Basis(real.source, real.is_synthetic, real.has_calibrated)
    checks = Checks(
        reference=ModelReference(trials, basis, tolerance),
        cpu=request.cpu,
        try_out=try_out,
    )
    wanted = LoweringRequest(
        plan.programs, options, plan.constants or None, config, checks=checks, linking=plan.linking
    )
    result = run.run(replace(wanted, destination=destination, progress=progress))
    result.report.notes += plan.notes
    verify.require_right(result.verdict)
    if request.profile:
        progress("profiling")
        _profile(wanted, plan, result.report)
    written = destination.paths if destination else []
    return Exported(
        result.manager,
        result.report,
        task.name,
        result.verdict,
        plan.usage,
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
