"""The files of a model on the hub or in a folder, and what is wrong if they do not load."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.processors import AUTO_CLASSES

_WEIGHTS = (".safetensors", ".bin")
_TEXTS = ("config.json", "tokenizer.json")
_USE_THE_ORIGINAL = "Export the transformers checkpoint that it was made from, with --quantize."


@dataclass(frozen=True)
class Processor:
    loaded: Any = None
    auto_class: str = AUTO_CLASSES[0]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust_remote_code, "revision": self.revision}

    def file(self, name: str) -> Path | None:
        with suppress(OSError, ValueError):
            found = transformers.utils.cached_file(self.name, name, revision=self.revision)
            return Path(found) if found else None
        return None

    def commit(self) -> str | None:
        """Returns the commit on the hub that the revision has resolved to."""
        found = self.file("config.json") or self.file("adapter_config.json")
        return (
            found.parent.name
            if found and found.parent.parent.name == "snapshots"
            else self.revision
        )

    def pools(self) -> bool:
        """Whether sentence-transformers saved it. Its config may still name an earlier head."""
        modules = self.file("modules.json")
        return modules is not None and b'.Pooling"' in modules.read_bytes()

    def config(self) -> Any:
        path = Path(self.name)
        self._refuse_other_formats()
        if path.is_file():
            raise InputError(f"{path} is a file, not a model's folder or its name on the hub")
        if path.is_dir() and not (path / "config.json").is_file():
            raise InputError(f"{path} holds no config.json, so it is no transformers model")
        try:
            return transformers.AutoConfig.from_pretrained(self.name, **self.settings)
        except Exception as error:  # Each field of a config has a check of its own.
            raise self.refusal(error) from error

    def require_readable_weights(self, config: Any) -> None:
        """Refuses MLX's quantized checkpoints, which transformers would misread."""
        settings = getattr(config, "quantization", None)
        if isinstance(settings, dict) and {"bits", "group_size"} <= settings.keys():
            raise InputError(f"{self.name} is quantized for Apple's MLX. {_USE_THE_ORIGINAL}")

    def _refuse_other_formats(self) -> None:
        path = Path(self.name)
        files = sorted(filter(Path.is_file, path.iterdir() if path.is_dir() else [path]))
        weights = [file for file in files if file.suffix in _WEIGHTS]
        needed = [file for file in weights if file.suffix == _WEIGHTS[0]] or weights
        for file in (*needed, *(file for file in files if file.name in _TEXTS or file == path)):
            if _head(file).startswith(b"version https://git-lfs"):
                raise InputError(
                    f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
                    "folder."
                )
        is_gguf = not weights and any(_head(file).startswith(b"GGUF") for file in files)
        if is_gguf or (
            not path.exists() and "gguf" in self.name.lower() and not self.file("config.json")
        ):
            raise InputError(f"{self.name} is in llama.cpp's GGUF format. {_USE_THE_ORIGINAL}")

    def adapted_base(self) -> "Checkpoint | None":
        """The base model, if this is a LoRA adapter or another of peft's."""
        if self.file("config.json") or not self.file("adapter_config.json"):
            return None
        config = self.adapter_config()
        if config.is_prompt_learning:
            raise InputError(
                f"{self.name} adds virtual tokens, which cannot be merged into weights"
            )
        if not config.base_model_name_or_path:
            raise InputError(f"{self.name} is an adapter, and does not name its base model")
        return Checkpoint(config.base_model_name_or_path, self.trust_remote_code, config.revision)

    def adapter_config(self) -> Any:
        import peft

        try:
            return peft.PeftConfig.from_pretrained(self.name, revision=self.revision)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise self.refusal(error) from error

    def processor(self) -> Processor:
        """The tokenizer or processor, if there is one."""
        for name in AUTO_CLASSES:
            with suppress(OSError, ValueError, TypeError, ImportError, KeyError):
                found = getattr(transformers, name).from_pretrained(self.name, **self.settings)
                if not _is_made_up(getattr(found, "tokenizer", found)):
                    return Processor(self._with_pictures(found), name)
        base = self.adapted_base()
        return base.processor() if base else Processor()

    def _with_pictures(self, found: Any) -> Any:
        """AutoProcessor gives the tokenizer alone if no file names a class that holds both."""
        if not hasattr(found, "all_special_ids") or not self.file("preprocessor_config.json"):
            return found
        with suppress(OSError, ValueError):
            pictures = transformers.AutoImageProcessor.from_pretrained(self.name, **self.settings)
            return transformers.TrOCRProcessor(pictures, found)  # It adds nothing to the two.
        return found

    def sentence_transformer(self) -> Any:
        if not self.file("modules.json"):
            return None
        import sentence_transformers

        try:
            return sentence_transformers.SentenceTransformer(
                self.name, device="cpu", **self.settings
            )
        except Exception as error:
            raise self.refusal(error) from error

    def refusal(self, error: Exception) -> InputError:
        if "trust_remote_code" in str(error):
            return InputError(
                f"{self.name} runs code of its own. If you trust it, pass --trust-remote-code."
            )
        reason = " ".join(" ".join(str(error).strip().splitlines()[:2]).split())
        if Path(self.name).is_dir() or not isinstance(error, OSError):
            return InputError(f"cannot load {self.name}: {reason}")
        return InputError(f"{self.name} is no folder, and cannot be loaded from the hub: {reason}")


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(32)
    return b""


def _is_made_up(tokenizer: Any) -> bool:
    """Without its files, transformers makes up a tokenizer of special tokens."""
    is_tokenizer = hasattr(tokenizer, "all_special_ids")
    return is_tokenizer and tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1
