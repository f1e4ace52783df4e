"""Loads a checkpoint's model, for the task that it fits."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.widened import widen_lazily
from xnnconfigs.hub.checkpoints import adapters
from xnnconfigs.hub.checkpoints.checkpoint import Checkpoint
from xnnconfigs.hub.task import Model, Task
from xnnconfigs.hub.tasks import Tasks

_ADAPTER_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}

# Older releases of transformers saved these buffers, which a model computes by itself.
_RECOMPUTED = (
    "position_ids",
    "token_type_ids",
    "inv_freq",
    "num_batches_tracked",
    "masked_bias",
    "relative_position_index",
)
_PARTS_OF_A_WEIGHT = ("weight", "input", "lora", "base_layer", "quant", "parametrizations")
_NAMED = 3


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
    checkpoint.require_readable_weights(config)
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
    _refuse_unread_tensors(checkpoint, model, notes["unexpected_keys"])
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


def _refuse_unread_tensors(
    checkpoint: Checkpoint, model: Model, unexpected: Collection[str]
) -> None:
    """Refuses tensors that belong to a layer of the model, as a weight's scales do.

    A whole module that the model lacks is a head or a tower which the task does not need.
    """
    prefix = f"{model.base_model_prefix}."
    layers = {
        name.removeprefix(prefix)
        for name, module in model.named_modules()
        if name and next(module.parameters(recurse=False), None) is not None
    }

    def is_in_a_layer(key: str) -> bool:
        *path, name = key.removeprefix(prefix).split(".")
        if name.endswith(_RECOMPUTED):
            return False
        is_listed = bool(path) and ".".join(path) in layers
        is_below = len(path) > 1 and ".".join(path[:-1]) in layers and not path[-1].isdigit()
        return is_listed or (is_below and path[-1].startswith(_PARTS_OF_A_WEIGHT))

    if unread := sorted(filter(is_in_a_layer, unexpected)):
        more = f" and {len(unread) - _NAMED} more" * (len(unread) > _NAMED)
        raise InputError(
            f"{checkpoint.name} holds tensors that the model does not read: "
            f"{', '.join(unread[:_NAMED])}{more}. If they are the scales of quantized weights, "
            "export the original checkpoint with --quantize. Otherwise, correct its config.json."
        )
