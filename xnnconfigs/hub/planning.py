"""From a checkpoint to the blueprint of its file. `export` and `verify` both start here."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError, LoweringError, flag
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.split import Split
from xnnconfigs.hub.checkpoints import loading
from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint, Processor
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.request import ExportRequest
from xnnconfigs.hub.task import (
    Blueprint,
    Subject,
    Task,
    sharing_weights,
    weights_read,
)
from xnnconfigs.hub.tasks import Tasks
from xnnconfigs.hub.trace_errors import trace_failure
from xnnconfigs.pipeline.options import Options


def load_subject(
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


def make_blueprint(planner: Callable[[], Blueprint], task: Task, subject: Subject) -> Blueprint:
    try:
        with torch.no_grad():
            plan = planner()
    except InputError:
        raise
    except Exception as error:
        kind = type(subject.model).__name__
        raise LoweringError(f"cannot export a {kind}: {trace_failure(error)}") from error
    _require_honoured(task, subject, plan.honours)
    read = set().union(*map(weights_read, plan.programs.values()))
    if random := sorted(read.intersection(subject.missing_weights)):
        raise InputError(
            f"the checkpoint lacks {len(random)} weights that the outputs depend on, such as "
            f"{random[0]}, so they would be random. Is it trained for {task.name}? If it is for "
            "another task, name that with --task."
        )
    return plan


def check_before_tracing(
    task: Task, subject: Subject, options: Options, data: CalibrationData
) -> None:
    """Rejects what the model alone shows to be wrong, since tracing a large one takes minutes."""
    if not hasattr(task, "accepted"):  # A plugin's task says what it takes only in its blueprint.
        return
    accepted = task.accepted(subject)
    _require_honoured(task, subject, accepted.options)
    if data.kinds and set(data.kinds).isdisjoint(accepted.data):
        data.require(*accepted.data)
    if not (subject.checkpoint and subject.checkpoint.file("modules.json")):  # It adds layers.
        modules = subject.model.named_modules(remove_duplicate=False)
        names = {name for path, module in modules for name in (path, type(module).__name__)}
        options.settings.quantization.check_names(names - {""}, names)


def _require_honoured(task: Task, subject: Subject, honours: Collection[str]) -> None:
    given = [*subject.sizes.given, *subject.shortcuts.given]
    if unused := [name for name in given if name not in honours]:
        takes = " and ".join(map(flag, sorted(honours))) or "no sizes"
        raise InputError(
            f"{flag(unused[0])} does not apply to this model. For {task.name}, it takes {takes}."
        )


def real_inputs(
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
