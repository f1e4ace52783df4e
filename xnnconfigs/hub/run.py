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

from xnnconfigs.checking import comparison, proof
from xnnconfigs.checking.checker import Checker, Files, Trial, Verdict
from xnnconfigs.checking.trials import Trials
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.lowering.job import Job
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner, options_of
from xnnconfigs.lowering.pipeline import Lowered, Pipeline
from xnnconfigs.lowering.writing import Destination, send_weights_out
from xnnconfigs.quantization.samples import Samples
from xnnconfigs.report.model import Report
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.host import Host

try:
    from transformers import PreTrainedModel
except ImportError as error:
    raise ImportError('export needs transformers: pip install "xnnconfigs[hub]"') from error

from xnnconfigs.hub import encoder_inputs, runner, seq2seq, tasks, tokenizer_files
from xnnconfigs.hub.loading import Checkpoint, Loaded
from xnnconfigs.hub.material import Material
from xnnconfigs.hub.plan import Evidence, Plan, Progress, Sizes, Subject, weights_read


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
    evidence: str = ""  # What the accuracy was measured on.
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
    material = Material.of(calibration)
    partitioner = ExtendedXnnpackPartitioner(**options)  # A slip is answered before the long work.
    quantizes = bool(options_of(partitioner).request.recipe)
    if calibration is not None and not quantizes:
        raise InputError("calibration gives samples to quantize, so it needs quantize.")
    if order.cpu:
        toolchain.ready(order.cpu)
    subject = _subject(order, quantizes, progress)
    progress(f"exporting for {subject.task}")
    plan = _planned(tasks.named(subject.task).planned, subject)
    if not order.destination:
        return _one_file(order, partitioner, material, progress, plan, subject, None, None)
    one_file = partial(_one_file, order, partitioner, material, progress)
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


def _planned(planner: Callable[[Subject], Plan], subject: Subject) -> Plan:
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
    partitioner: ExtendedXnnpackPartitioner,
    material: Material,
    progress: Progress,
    plan: Plan,
    subject: Subject,
    destination: Destination | None,
    tokenizer: tokenizer_files.Saved | None,
) -> Exported:
    options, evidence = options_of(partitioner), Evidence("", {}, [])
    if material.calls is not None:
        options, evidence = (
            options.with_samples(Samples.of(material.calls)),
            Evidence("your samples", {}, []),
        )
    elif recipe := options.request.recipe:
        with torch.no_grad():
            evidence = plan.evidence(material, options.uses_gptq or bool(recipe.max_size), progress)
        if recipe.rounds_inputs and any(evidence.calibration.values()):
            options = options.with_samples(Samples.of(evidence.calibration))
    config = ExecutorchBackendConfig()
    if destination and destination.weights:
        config = send_weights_out(plan.programs.values())
    config.memory_planning_pass = MemoryPlanningPass(alloc_graph_input=plan.copies_inputs)
    pipeline = Pipeline(
        plan.programs,
        partitioner,
        plan.constants or None,
        config,
        progress,
        options,
        holds_out_samples=material.calls is not None,
    )
    lowered = pipeline.run()
    if order.profile:
        _profile(pipeline, plan, lowered.job)
    progress("checking against eager")
    trials = [*plan.trials, *evidence.held_out]
    if material.calls is not None:
        trials += _sample_trials(lowered.job, pipeline)
    staged = (
        destination.staged(lowered.manager)
        if destination
        else proof.temporary_files(lowered.manager)
    )
    tolerance = comparison.whole_model_tolerance(subject.model.dtype)
    question = plan.question if tokenizer and tokenizer.loads_in_cpp else None
    with staged as files:
        with Host() as host:
            checker = Checker(host, float_tolerance=tolerance, cpu=order.cpu)
            verdict = _proven(checker, pipeline, lowered, files, trials)
            answer = plan.answer(_runner(host, files)) if plan.answer and not question else ""
        if question and tokenizer and not any(c.status == "skipped" for c in verdict.checks):
            progress("asking through ExecuTorch's runner")
            answer = runner.answer(files, tokenizer.folder, question)
    written = destination.paths if destination else []
    report = lowered.job.report
    return Exported(
        lowered.manager, report, subject.task, verdict, plan.usage, evidence.source, answer, written
    )


def _profile(pipeline: Pipeline, plan: Plan, job: Job) -> None:
    """On a lowering of its own, since the event tracer needs other debug handles in the file."""
    from xnnconfigs.checking.profile import measure  # Its imports are slow.

    pipeline.progress("profiling")
    other = replace(pipeline, partitioner=ExtendedXnnpackPartitioner(), progress=lambda step: None)
    edge = other.delegated()
    calls = {trial.call.method: trial.call for trial in reversed(plan.trials)}
    measure(job.report, edge, partial(other.planned, edge), [calls[name] for name in plan.programs])


def _sample_trials(job: Job, pipeline: Pipeline) -> list[Trial]:
    trials = Trials(job, pipeline.programs)
    trials.add_samples()
    return [replace(trial, is_checked=False) for trial in trials.accepted]


def _proven(
    checker: Checker, pipeline: Pipeline, lowered: Lowered, files: Files, trials: list[Trial]
) -> Verdict:
    def find_culprit() -> str | None:
        checked = [trial for trial in trials if trial.is_checked]
        if not checker.traced_rightly(lowered.job, checked):
            label = verdict.fault and verdict.fault.label
            raise LoweringError(
                f"the traced model differs from eager PyTorch on {label}. "
                "Its algorithm may depend on its input's size, so try a smaller --capacity, or a "
                "fixed --image-size."
            )
        return proof.config_at_fault(pipeline, lowered.job, checker, checked)

    verdict = checker.verdict(lowered.job, files, trials)
    proof.require_right(verdict, lowered.job, find_culprit, pipeline.progress)
    return verdict


def _runner(host: Host, files: Files) -> Callable[[Call], list[Any]]:
    def run(call: Call) -> list[Any]:
        (result,) = host.run(files.program, [call], weights=files.weights, resumes=True)
        if result.outputs is None:
            raise LoweringError(f"the file does not run: {result.error}")
        return result.outputs

    return run
