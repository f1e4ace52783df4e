"""Loads a checkpoint's model, for the task that it fits."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.widened import widen_lazily
from xnnconfigs.hub import adapters
from xnnconfigs.hub.checkpoint import Checkpoint
from xnnconfigs.hub.plan import Model, Task
from xnnconfigs.hub.tasks import Tasks

_ADAPTER_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


@dataclass(frozen=True)
class Loaded:
    model: Model
    task: Task
    missing_weights: Collection[str] = ()


def load(checkpoint: Checkpoint, tasks: Tasks, task: Task | None, stays_mapped: bool) -> Loaded:
    """In float32. With `stays_mapped`, 16-bit weights are widened only as they are read."""
    if base := checkpoint.adapted_base():
        head = _ADAPTER_HEADS.get(checkpoint.adapter_config().task_type or "")
        task = task or (tasks.fitting([head]) if head else None)
        loaded = load(base, tasks, task, stays_mapped=False)
        merged = adapters.merged(checkpoint, loaded.model, loaded.missing_weights)
        return Loaded(merged.model, loaded.task, merged.missing_weights)
    config = checkpoint.config()
    task = task or (tasks.fitting(["AutoModel"]) if checkpoint.pools() else _task_of(config, tasks))
    is_quantized = getattr(config, "quantization_config", None) is not None
    dtype = "auto" if stays_mapped and not is_quantized else torch.float32
    settings = dict(checkpoint.settings)
    if "num_classes" in (getattr(config, "model_args", None) or ()):
        del config.model_args["num_classes"]  # timm saves it, and transformers passes it again.
        settings["config"] = config
    try:
        model, notes = getattr(transformers, task.loader(config)).from_pretrained(
            checkpoint.name, dtype=dtype, output_loading_info=True, **settings
        )
    except Exception as error:  # Each format of weights has errors of its own.
        raise checkpoint.refusal(error) from error
    if dtype == "auto" and model.dtype != torch.float32:
        widen_lazily(model)
    if is_quantized:  # Tracing fails on integers that ask for a gradient.
        model.requires_grad_(False)
    _refuse_lost_layers(checkpoint, model, notes["unexpected_keys"])
    return Loaded(model, task, set(notes["missing_keys"]))


def _task_of(config: Any, tasks: Tasks) -> Task:
    own = [name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")]
    classes = list(config.architectures or ())
    if not classes and not own:
        return tasks.for_model_type(config.model_type, config.num_labels > 0)
    is_built_in = any(hasattr(transformers, name) for name in classes)
    return tasks.fitting(classes if is_built_in else [*classes, *own])


def _refuse_lost_layers(checkpoint: Checkpoint, model: Model, unexpected: Collection[str]) -> None:
    """Their weights are named as the model's own, but for a number. Others are a head's."""

    def pattern(key: str) -> str:
        return re.sub(r"(?<![^.])\d+(?![^.])", "*", key.removeprefix(f"{model.base_model_prefix}."))

    known = {pattern(key) for key in model.state_dict()}
    if lost := sorted(key for key in unexpected if "*" in pattern(key) and pattern(key) in known):
        raise InputError(
            f"{checkpoint.name} holds more layers than its config.json names, so {len(lost)} "
            f"weights such as {lost[0]} would be lost. Correct the number of layers there."
        )
