"""Gets a model and its tokenizer from the hub or a folder, and says what is wrong if it cannot."""

from pathlib import Path
from typing import Any

import torch
import transformers

from xnnconfigs.core.errors import InputError, warn
from xnnconfigs.hub import tasks
from xnnconfigs.hub.tasks import Task


def config_of(name: str, trust_remote_code: bool) -> Any:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file, not a model's folder or its name on the hub")
    if path.is_dir() and not (path / "config.json").is_file():
        raise InputError(f"{name} holds no config.json, so it is no transformers model")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _refusal(name, error) from error


def task_of(config: Any) -> Task:
    own = [name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")]
    classes = list(config.architectures or ())
    is_built_in = any(hasattr(transformers, name) for name in classes)
    return tasks.of(classes if is_built_in else [*classes, *own])


def model_of(name: str, task: Task, trust_remote_code: bool) -> Any:
    try:
        model, notes = getattr(transformers, task.loader).from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    except Exception as error:  # Each format of weights has errors of its own.
        raise _refusal(name, error) from error
    if missing := sorted(notes["missing_keys"]):
        warn(f"{name} lacks {len(missing)} weights, such as {missing[0]}, so they are random.")
    return model


def processor_of(name: str, trust_remote_code: bool) -> Any:
    """The tokenizer or processor. None if there is none."""
    try:
        found = transformers.AutoProcessor.from_pretrained(
            name, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
    tokenizer = getattr(found, "tokenizer", found)
    # Without its files, transformers makes up a tokenizer of special tokens.
    is_made_up = (
        hasattr(tokenizer, "all_special_ids")
        and tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1
    )
    return None if is_made_up else found


def _refusal(name: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{name} runs code of its own. If you trust it, pass --trust-remote-code."
        )
    reason = str(error).strip().partition("\n")[0]
    if Path(name).is_dir() or not isinstance(error, OSError):
        return InputError(f"cannot load {name}: {reason}")
    return InputError(f"{name} is no folder, and cannot be loaded from the hub: {reason}")
