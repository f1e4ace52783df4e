"""Gets a model and its tokenizer from the hub or a folder, and says what is wrong if it cannot."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.widened import widen_lazily
from xnnconfigs.hub import tasks
from xnnconfigs.hub.tasks import Task


@dataclass(frozen=True)
class Loaded:
    model: Any
    task: Task
    missing_weights: Collection[str] = ()


@dataclass(frozen=True)
class Checkpoint:
    name: str
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def _settings(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, "revision": self.revision}

    def _has(self, file: str) -> bool:
        try:
            return bool(transformers.utils.cached_file(self.name, file, revision=self.revision))
        except (OSError, ValueError):
            return False

    def _pools(self) -> bool:
        """Whether sentence-transformers saved it. Its config may still name an earlier head."""
        if not self._has("modules.json"):
            return False
        path = transformers.utils.cached_file(self.name, "modules.json", revision=self.revision)
        return b'.Pooling"' in Path(path).read_bytes()

    def adapted_base(self) -> "Checkpoint | None":
        """The base model, if this is a LoRA adapter or another of peft's."""
        if self._has("config.json") or not self._has("adapter_config.json"):
            return None
        import peft

        try:
            config = peft.PeftConfig.from_pretrained(self.name, revision=self.revision)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise self._refusal(error) from error
        if config.is_prompt_learning:
            raise InputError(
                f"{self.name} adds virtual tokens, which cannot be merged into weights"
            )
        if not config.base_model_name_or_path:
            raise InputError(f"{self.name} is an adapter, and does not name its base model")
        return Checkpoint(config.base_model_name_or_path, self.trust_remote_code, config.revision)

    def load(self, task: Task | None, stays_mapped: bool) -> Loaded:
        """In float32. With `stays_mapped`, 16-bit weights are widened only as they are read."""
        if base := self.adapted_base():
            return self._merged_into(base, task)
        config = self._config()
        task = task or (tasks.named("feature-extraction") if self._pools() else _task_of(config))
        is_quantized = getattr(config, "quantization_config", None) is not None
        dtype = "auto" if stays_mapped and not is_quantized else torch.float32
        loader = next(filter(tasks.is_one_tower, config.architectures or ()), task.loader)
        try:
            model, notes = getattr(transformers, loader).from_pretrained(
                self.name, dtype=dtype, output_loading_info=True, **self._settings
            )
        except Exception as error:  # Each format of weights has errors of its own.
            raise self._refusal(error) from error
        if dtype == "auto" and model.dtype != torch.float32:
            widen_lazily(model)
        if is_quantized:  # Tracing fails on integers that ask for a gradient.
            model.requires_grad_(False)
        self._refuse_lost_layers(model, notes["unexpected_keys"])
        return Loaded(model, task, set(notes["missing_keys"]))

    def processor(self) -> Any:
        """The tokenizer or processor. None if there is none."""
        try:
            found = transformers.AutoProcessor.from_pretrained(self.name, **self._settings)
        except (OSError, ValueError, TypeError, ImportError):
            found = None
        tokenizer = getattr(found, "tokenizer", found)
        # Without its files, transformers makes up a tokenizer of special tokens.
        if hasattr(tokenizer, "all_special_ids"):
            found = found if tokenizer.vocab_size > len(tokenizer.all_special_ids) + 1 else None
        if found is None and (base := self.adapted_base()):
            return base.processor()
        return found

    def sentence_head(self) -> Any:
        """The pooling, dense layers and normalization of a sentence-transformers checkpoint."""
        if not self._has("modules.json"):
            return None
        import sentence_transformers

        try:
            whole = sentence_transformers.SentenceTransformer(
                self.name, device="cpu", **self._settings
            )
        except Exception as error:
            raise self._refusal(error) from error
        head: Any = torch.nn.Sequential(*list(whole)[1:]).float().eval().requires_grad_(False)
        head.max_seq_length = whole.max_seq_length
        return head if len(head) else None

    def _config(self) -> Any:
        path = Path(self.name)
        if path.is_file():
            raise InputError(f"{path} is a file, not a model's folder or its name on the hub")
        if path.is_dir() and not (path / "config.json").is_file():
            raise InputError(f"{path} holds no config.json, so it is no transformers model")
        try:
            return transformers.AutoConfig.from_pretrained(self.name, **self._settings)
        except Exception as error:  # Each field of a config has a check of its own.
            raise self._refusal(error) from error

    def _merged_into(self, base: "Checkpoint", task: Task | None) -> Loaded:
        import peft

        kind = peft.PeftConfig.from_pretrained(self.name, revision=self.revision).task_type
        stored = peft.load_peft_weights(self.name, device="cpu", revision=self.revision)
        name = _ADAPTER_TASKS.get(kind or "")
        loaded = base.load(task or (tasks.named(name) if name else None), stays_mapped=False)
        try:
            adapted = peft.PeftModel.from_pretrained(
                loaded.model, self.name, revision=self.revision
            )
        except Exception as error:
            raise self._refusal(error) from error
        if (
            lacking := peft.get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
            - stored.keys()
        ):
            raise InputError(f"{self.name} lacks weights of its adapter, such as {min(lacking)}")
        given = {key.removeprefix("base_model.model.") for key in stored}
        return Loaded(adapted.merge_and_unload(), loaded.task, set(loaded.missing_weights) - given)

    def _refuse_lost_layers(self, model: Any, unexpected: Collection[str]) -> None:
        """Their weights are named as the model's own, but for a number. Others are a head's."""

        def pattern(key: str) -> str:
            return re.sub(
                r"(?<![^.])\d+(?![^.])", "*", key.removeprefix(f"{model.base_model_prefix}.")
            )

        known = {pattern(key) for key in model.state_dict()}
        if lost := sorted(
            key for key in unexpected if "*" in pattern(key) and pattern(key) in known
        ):
            raise InputError(
                f"{self.name} holds more layers than its config.json names, so {len(lost)} weights "
                f"such as {lost[0]} would be lost. Correct the number of layers there."
            )

    def _refusal(self, error: Exception) -> InputError:
        if "trust_remote_code" in str(error):
            return InputError(
                f"{self.name} runs code of its own. If you trust it, pass --trust-remote-code."
            )
        reason = " ".join(" ".join(str(error).strip().splitlines()[:2]).split())
        if Path(self.name).is_dir() or not isinstance(error, OSError):
            return InputError(f"cannot load {self.name}: {reason}")
        return InputError(f"{self.name} is no folder, and cannot be loaded from the hub: {reason}")


_ADAPTER_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
}


def _task_of(config: Any) -> Task:
    own = [name for name in getattr(config, "auto_map", None) or () if name.startswith("AutoModel")]
    classes = list(config.architectures or ())
    if not classes and not own:
        return tasks.of_model_type(config.model_type, config.num_labels > 0)
    is_built_in = any(hasattr(transformers, name) for name in classes)
    return tasks.of(classes if is_built_in else [*classes, *own])
