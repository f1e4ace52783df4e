"""The steps of one export."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.passes import MemoryPlanningPass

from xnnconfigs.checking import comparison
from xnnconfigs.checking.accuracy import Basis
from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.lowering import building, proving, run
from xnnconfigs.lowering import order as lowering
from xnnconfigs.lowering.options import Options
from xnnconfigs.lowering.writing import Destination, send_weights_out
from xnnconfigs.quantization.samples import Samples
from xnnconfigs.report.model import Report
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import Call, Files
from xnnconfigs.runtime.host import Host

try:
    from transformers import PreTrainedModel
except ImportError as error:
    raise ImportError('export needs transformers: pip install "xnnconfigs[hub]"') from error

from xnnconfigs.hub import encoder_inputs, runner, seq2seq, tasks, tokenizer_files
from xnnconfigs.hub.calibration_data import CalibrationData
from xnnconfigs.hub.loading import Checkpoint, Loaded
from xnnconfigs.hub.plan import Blueprint, Progress, RealInputs, Sizes, Subject, weights_read


@dataclass(frozen=True)
class Order:
    """The arguments of `export`."""

    model: str | os.PathLike[str] | torch.nn.Module
    destination: Destination | None
    task: str | None
    sizes: Sizes
    options: dict[str, Any]
    trust_remote_code: bool = False
    revision: str | None = None
    cpu: str | None = None
    profile: bool = False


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


def exported(order: Order, progress: Progress) -> Exported:
    options = dict(order.options)
    calibration = options.pop("calibration", None)
    if order.destination:
        inputs = getattr(order.model, "name_or_path", order.model), calibration
        order.destination.check(
            *(Path(x) for x in inputs if x and isinstance(x, str | os.PathLike))
        )
    data = CalibrationData.of(calibration)
    checked = Options.of(**options)  # A slip is answered before the long work.
    lowering.require_a_loss(checked)
    quantizes = checked.is_lossy
    if calibration is not None and not quantizes:
        raise InputError("calibration gives samples to quantize, so it needs quantize.")
    if order.cpu:
        toolchain.ready(order.cpu)
    subject = _subject(order, quantizes, progress)
    progress(f"exporting for {subject.task}")
    plan = _planned(tasks.named(subject.task).planned, subject)
    if not order.destination:
        return _one_file(order, checked, data, progress, plan, subject, None, None)
    one_file = partial(_one_file, order, checked, data, progress)
    with tokenizer_files.saved(subject, plan) as tokenizer:
        result = one_file(plan, subject, order.destination, tokenizer)
        result.weights = order.destination.weights
        if subject.task == "speech-to-text":
            progress("exporting for the ASR runner")
            other = _planned(partial(seq2seq.planned, for_asr_runner=True), subject)
            result.files += one_file(other, subject, order.destination.beside("asr"), None).files
        result.folder = tokenizer_files.write(tokenizer, order.destination.program)
    return result


def _subject(order: Order, stays_mapped: bool, progress: Progress) -> Subject:
    task = tasks.named(order.task) if order.task else None
    if isinstance(order.model, PreTrainedModel):
        model = encoder_inputs.twin(order.model)
        checkpoint = Checkpoint(model.name_or_path, order.trust_remote_code, order.revision)
        loaded = Loaded(model, task or tasks.of([kind.__name__ for kind in type(model).__mro__]))
    elif isinstance(order.model, str | os.PathLike):
        progress("loading the model")
        checkpoint = Checkpoint(os.fspath(order.model), order.trust_remote_code, order.revision)
        loaded = checkpoint.load(task, stays_mapped)
    else:
        kind = type(order.model).__name__
        raise TypeError(f"Expected a name, a folder or a transformers model, not a {kind}.")
    is_named, embeds = bool(checkpoint.name), loaded.task.name == "feature-extraction"
    return Subject(
        loaded.model.eval(),
        checkpoint.processor() if is_named else None,
        order.sizes,
        loaded.task.name,
        loaded.missing_weights,
        checkpoint.sentence_head() if is_named and embeds else None,
        order.revision,
    )


def _planned(planner: Callable[[Subject], Blueprint], subject: Subject) -> Blueprint:
    try:
        with torch.no_grad():
            plan = planner(subject)
    except InputError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise LoweringError(f"cannot export a {type(subject.model).__name__}: {reason}") from error
    read = set().union(*map(weights_read, plan.programs.values()))
    if random := sorted(read.intersection(subject.missing_weights)):
        raise InputError(
            f"the checkpoint lacks {len(random)} weights that the outputs depend on, such as "
            f"{random[0]}, so they would be random. Is it trained for {subject.task}? If it is for "
            "another task, name that with --task."
        )
    return plan


def _one_file(
    order: Order,
    options: Options,
    data: CalibrationData,
    progress: Progress,
    plan: Blueprint,
    subject: Subject,
    destination: Destination | None,
    tokenizer: tokenizer_files.Saved | None,
) -> Exported:
    real_inputs = RealInputs("", {}, [])
    if data.calls is not None:
        options = options.with_samples(Samples.of(data.calls))
    elif options.is_lossy:
        recipe = options.request.recipe
        with torch.no_grad():
            real_inputs = plan.real_inputs(
                data, options.weighs_errors and recipe.has_four_bits, progress
            )
        if (recipe.rounds_inputs or options.request.has_half_math) and any(
            real_inputs.calibration.values()
        ):
            options = options.with_samples(Samples(real_inputs.calibration, holds_out=False))
    config = ExecutorchBackendConfig()
    if destination and destination.weights:
        config = send_weights_out(plan.programs.values())
    config.memory_planning_pass = MemoryPlanningPass(alloc_graph_input=plan.copies_inputs)
    answers: list[str] = []

    def try_out(files: Files, host: Host) -> None:
        if plan.question and tokenizer and tokenizer.loads_in_cpp:
            host.release()
            progress("asking through ExecuTorch's runner")
            answers.append(runner.answer(files, tokenizer.folder, plan.question))
        elif plan.answer:
            answers.append(plan.answer(_runner(host, files)))

    tolerance = comparison.whole_model_tolerance(subject.model.dtype)
    trials, basis = [*plan.trials, *real_inputs.held_out], Basis(real_inputs.source)
    checks = lowering.Checks(
        reference=lowering.Reference(trials, basis, tolerance), cpu=order.cpu, try_out=try_out
    )
    wanted = lowering.Order(plan.programs, options, plan.constants or None, config, checks=checks)
    result = run.lowered(replace(wanted, destination=destination, progress=progress))
    proving.require_right(result.verdict)
    if order.profile:
        progress("profiling")
        _profile(wanted, plan, result.report)
    written = destination.paths if destination else []
    return Exported(
        result.manager,
        result.report,
        subject.task,
        result.verdict,
        plan.usage,
        "".join(answers),
        written,
    )


def _profile(order: lowering.Order, plan: Blueprint, report: Report) -> None:
    """On a lowering of its own, since the event tracer needs other debug handles in the file."""
    from xnnconfigs.lowering.profile import measure  # Its imports are slow.

    start = building.delegated(order, building.prepared(order))
    calls = {trial.call.method: trial.call for trial in reversed(plan.trials)}
    finish = partial(building.finished, order, start)
    measure(report, start.edge, finish, [calls[name] for name in plan.programs])


def _runner(host: Host, files: Files) -> Callable[[Call], list[Any]]:
    def run(call: Call) -> list[Any]:
        (result,) = host.run(files.program, [call], weights=files.weights, resumes=True)
        if result.outputs is None:
            raise LoweringError(f"the file does not run: {result.error}")
        return result.outputs

    return run
