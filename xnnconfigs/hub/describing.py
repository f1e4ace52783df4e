"""What an export says about its file: the manifest, and the Python that runs it."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from xnnconfigs.checking.accuracy.summary import Accuracy
from xnnconfigs.core.config import names
from xnnconfigs.hub.checkpoints.tokenizer_files import Saved
from xnnconfigs.hub.request import ExportRequest
from xnnconfigs.hub.running import processor_files
from xnnconfigs.hub.running.model import LoadedModel
from xnnconfigs.hub.task import Blueprint, Subject, Task
from xnnconfigs.runtime.manifest import Manifest

LOAD = "model = hub.load(path)"
_WITH_LABELS = re.compile("classification|detection|segmentation")
_LONGEST_PHRASE = 60  # The manifest has little room for the loss.
_HINTS = {
    "image=image": "# `image` is a path or a PIL image.",
    "audio=audio": "# `audio` is a path, or a waveform at the model's sampling rate.",
}
_EXAMPLES = {"image": "image=image", "audio": "audio=audio"}


def manifest_of(
    request: ExportRequest,
    task: Task,
    subject: Subject,
    plan: Blueprint,
    tokenizer: Saved | None,
    companion: str | None,
) -> Manifest:
    """It holds no local path, so that equal arguments give equal bytes on any machine."""
    config, name = subject.model.config, subject.checkpoint.name if subject.checkpoint else None
    is_local, has_labels = bool(name) and _is_local(str(name)), _WITH_LABELS.search(task.name)
    known = getattr(config, "id2label", None) or {} if has_labels else {}
    scores = {"scores": {"function": _score_function(task, config)}} if has_labels else {}
    return Manifest(
        task.name,
        name and _without_path(name),
        is_local,
        subject.checkpoint.commit() if subject.checkpoint and not is_local else None,
        options=_options(request) | ({"companion": companion} if companion else {}),
        labels=[str(known.get(at, f"LABEL_{at}")) for at in range(max(known, default=-1) + 1)],
        preprocessing=(scores if task.name.endswith("classification") else {}) | plan.preprocessing,
        processor_class=subject.processor_class if tokenizer else None,
        processor_files=processor_files.digests(tokenizer.folder) if tokenizer else {},
    )


def _is_local(name: str) -> bool:
    return os.path.isdir(name) or os.path.isabs(name) or name.startswith(".") or name.count("/") > 1


def _without_path(name: str) -> str:
    return Path(os.path.abspath(name)).name if _is_local(name) else name


def _options(request: ExportRequest) -> dict[str, Any]:
    """Those that the user has set."""
    given, shortcuts = request.options, request.shortcuts
    draft: Any = getattr(shortcuts.draft, "name_or_path", shortcuts.draft)
    quantize = given.get("quantize")
    if isinstance(quantize, Mapping):
        quantize = quantize["*"] if set(quantize) == {"*"} else dict(quantize)
    found = {
        **asdict(request.sizes),
        "quantize": quantize,
        **{
            name: sorted(names(given.get(name))) or None
            for name in ("keep_float", "enable", "disable")
        },
        **{name: given.get(name) for name in ("max_size", "max_loss")},
        "calibration": given.get("calibration") is not None or None,
        "draft": draft if draft in (None, "lookup", "none") else _without_path(os.fspath(draft)),
        "prefix_cache": None if shortcuts.prefix_cache else False,
        "short_audio": shortcuts.short_audio or None,
    }
    return {name: value for name, value in found.items() if value is not None}


def _score_function(task: Task, config: Any) -> str:
    """As transformers' pipelines choose it."""
    if config.problem_type == "regression":
        return "none"
    is_alone = config.num_labels == 1 and task.name != "audio-classification"
    return (
        "sigmoid" if is_alone or config.problem_type == "multi_label_classification" else "softmax"
    )


def loss_of(accuracy: Accuracy | None) -> dict[str, Any] | None:
    if accuracy is None:
        return None
    worst = accuracy.quality
    figures = {"loss": worst.loss, "max_loss": worst.max_loss, "agreement": worst.agreement}
    return {
        "output": _short(worst.tensor),
        "meaning": worst.meaning,
        **{name: None if x is None else float(f"{x:.3g}") for name, x in figures.items()},
        "samples": worst.samples,
        "measured_on": _short(accuracy.basis.source),
    }


def _short(phrase: str) -> str:
    return re.sub(r"[^\w ,.']", "?", phrase[:_LONGEST_PHRASE], flags=re.ASCII)


def usage_of(task: Task, manifest: Manifest) -> str:
    """Returns a few lines that need only `path`. Without a processor, they show the methods."""
    kind: type[LoadedModel] = getattr(task, "loaded_as", LoadedModel)
    example, lines = kind.example, ["from xnnconfigs import hub", LOAD]
    if "text" not in manifest.preprocessing:
        example = next(
            (x for name, x in _EXAMPLES.items() if name in manifest.preprocessing), example
        )
    if not example or not manifest.processor_files:
        about = "# model.run(method, *inputs) calls these:"
        return "\n".join([*lines, about, "print(*model.manifest.methods.items(), sep='\\n')"])
    hints = [hint for argument, hint in _HINTS.items() if argument in example]
    return "\n".join([*lines, *hints, f"answer = model({example})", "print(answer)"])
