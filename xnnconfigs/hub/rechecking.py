"""Checks a file that was exported earlier against its checkpoint."""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.checking import difference
from xnnconfigs.checking.accuracy.summary import Basis
from xnnconfigs.checking.checker import Checker
from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.split import Split, spread
from xnnconfigs.hub import planning
from xnnconfigs.hub.data.calibration_data import CalibrationData, passages
from xnnconfigs.hub.request import ExportRequest
from xnnconfigs.hub.running.chat import TextGenerator
from xnnconfigs.hub.running.model import OpenFile
from xnnconfigs.hub.task import Blueprint, Shortcuts, Sizes, Subject, Task
from xnnconfigs.hub.tasks import Tasks
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.quantization.active_techniques import HALF_MATH
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.calls import Files
from xnnconfigs.runtime.host import Host
from xnnconfigs.runtime.manifest import Manifest

_PROMPTS = ("What is the capital of France?", "Give the name and colour of two fruits as JSON.")
_MOST_PROMPTS, _ANSWER_TOKENS = 8, 64


@dataclass(frozen=True)
class RecheckRequest:
    path: Path
    registry: Registry
    weights: Path | None = None
    model: str | None = None
    data: Path | None = None
    cpu: str | None = None
    tolerance: float | None = None
    max_loss: float | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Answers:
    """What a language model says to one prompt."""

    prompt: str
    float_model: str
    file: str


@dataclass(frozen=True)
class Rechecked:
    verdict: Verdict
    checkpoint: str
    answers: list[Answers] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"checkpoint": self.checkpoint, "answers": list(map(vars, self.answers))}

    @property
    def lines(self) -> list[str]:
        found = [f"{self.verdict.outcome}, against {self.checkpoint}"]
        for each in self.answers:
            file = "the same" if each.file == each.float_model else repr(each.file)
            found += [
                "",
                f"prompt:      {each.prompt}",
                f"float model: {each.float_model!r}",
                f"file:        {file}",
            ]
        return found


@torch_defaults()
def recheck(request: RecheckRequest, progress: Progress) -> Rechecked:
    file = OpenFile.at(request.path, request.weights, request.trust_remote_code)
    manifest, options = file.manifest, _options(request, file.manifest)
    data = replace(CalibrationData.of(request.data), only_measures=True)
    if request.cpu:
        toolchain.ready(request.cpu)
    export = _as_exported(request, manifest)
    task, subject = planning.load_subject(
        export, Tasks.of(request.registry), options.is_lossy, progress
    )
    subject = replace(subject, shortcuts=export.shortcuts)
    planning.check_before_tracing(task, subject, Options.of(registry=request.registry), data)
    progress("tracing the model")
    plan = _blueprint(task, subject, manifest)
    real = (
        planning.real_inputs(plan, options, data, progress)
        if options.is_lossy or data.kinds
        else Split()
    )
    measured = [replace(each, is_checked=not options.is_lossy) for each in real.held_out]
    trials = sorted([*plan.trials, *measured], key=lambda trial: not trial.is_checked)

    progress("checking against eager")
    regions = {name: Snapshot.of(functional_copy(each)) for name, each in plan.programs.items()}
    methods = {
        t.call.method: Snapshot.of_method(t.call.method, plan.linking.routines, regions)
        for t in trials
    }
    limits = options.settings.quantization.max_loss, request.tolerance
    with Host() as host:
        usual = difference.whole_model_tolerance(subject.model.dtype)
        checker = Checker(
            host, trials, Basis(real.source, real.is_synthetic), *limits, usual, request.cpu
        )
        files = Files(file.path, manifest.weights_of(file.path, request.weights))
        is_lossy = options.is_lossy or "short_audio" in manifest.options
        verdict = checker.verdict_on_export(methods, files, options.is_lossy, is_lossy)
    runs = all(check.status in ("ok", "mismatch") for check in verdict.checks)
    kind: Any = getattr(task, "loaded_as", object)
    if not (runs and issubclass(kind, TextGenerator) and manifest.processor_files):
        return Rechecked(verdict, str(export.model))
    progress("asking the float model and the file")
    prompts = spread(passages(data.texts), _MOST_PROMPTS) or list(_PROMPTS)
    return Rechecked(verdict, str(export.model), _answers(subject, kind(file), prompts))


def _options(request: RecheckRequest, manifest: Manifest) -> Options:
    """Only those that decide how the file is judged."""
    stored = manifest.options
    options = Options.of(
        registry=request.registry,
        quantize=stored.get("quantize"),
        max_size=stored.get("max_size"),
        max_loss=request.max_loss or stored.get("max_loss"),
        enable=[name for name in stored.get("enable", ()) if name == HALF_MATH],
    )
    if options.is_lossy and request.tolerance is not None:
        raise InputError(
            "A quantized file is judged by its loss, so pass --max-loss, not --tolerance."
        )
    if request.max_loss and not options.is_lossy:
        raise InputError("--max-loss is for a quantized file, and this is none.")
    return options


def _as_exported(request: RecheckRequest, manifest: Manifest) -> ExportRequest:
    """A draft model changes no logits, so it is not needed."""
    stored = manifest.options
    sizes = {each.name: stored.get(each.name) for each in fields(Sizes)}
    sizes["image_size"] = sizes["image_size"] and tuple(sizes["image_size"])
    name = request.model or _checkpoint(request.path, manifest)
    return ExportRequest(
        name,
        None,
        manifest.task,
        Sizes(**sizes),
        {},
        request.trust_remote_code,
        manifest.revision if name == manifest.checkpoint and not Path(name).is_dir() else None,
        shortcuts=Shortcuts(
            "none" if stored.get("draft") == "none" else None, stored.get("prefix_cache", True)
        ),
    )


def _checkpoint(path: Path, manifest: Manifest) -> str:
    """A local checkpoint's folder is sought here, beside the file, and around it."""
    name = manifest.checkpoint
    if name and not manifest.is_local:
        return name
    parents = (Path(), path.parent, *path.resolve().parents[1:2])
    if name and (found := next((p / name for p in parents if (p / name).is_dir()), None)):
        return str(found)
    source = f"a local folder named {name!r}" if name else "a model in memory"
    raise InputError(f"{path} was exported from {source}. Say where that is with --model.")


def _blueprint(task: Task, subject: Subject, manifest: Manifest) -> Blueprint:
    plan = planning.make_blueprint(partial(task.planned, subject), task, subject)
    if companion := manifest.options.get("companion"):
        return planning.make_blueprint(plan.companions[companion], task, subject)
    if plan.fallback and not manifest.preprocessing["image"]["varies"]:
        return planning.make_blueprint(plan.fallback, task, subject)
    return plan


@torch.no_grad()
def _answers(subject: Subject, model: TextGenerator, prompts: list[str]) -> list[Answers]:
    found, capacity = [], model.manifest.preprocessing["text"]["max_tokens"]
    for prompt in prompts:
        ids = torch.tensor([model.prompt_ids(prompt)])
        count = min(_ANSWER_TOKENS, capacity - ids.shape[1])
        if count < 1 or ids.max() >= subject.model.get_input_embeddings().num_embeddings:
            continue
        made = subject.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            num_beams=1,
        )
        wanted = model.tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)
        found.append(Answers(prompt, wanted, model(prompt, max_new_tokens=count)))
    return found
