"""Writes the tokenizer or processor beside a file, in a form that a phone can load."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import transformers

from xnnconfigs.core.errors import warn
from xnnconfigs.core.files import write_atomically
from xnnconfigs.hub.running.processor_files import GENERATION_CONFIG
from xnnconfigs.hub.task import Blueprint, Subject

_TOKENIZER = "tokenizer.json"
# In a process of its own, since it prints and may abort.
_TRIAL = """
import importlib.util, json, sys
place = importlib.util.find_spec("pytorch_tokenizers").submodule_search_locations[0]
sys.path.insert(0, place)
import pytorch_tokenizers_cpp
tokenizer = pytorch_tokenizers_cpp.HFTokenizer()
tokenizer.load(sys.argv[1])
print(json.dumps(tokenizer.encode(sys.argv[2], 0, 0)))
"""
_TEXT = "The ferry leaves at seven"


@dataclass(frozen=True)
class Saved:
    folder: Path
    loads_in_cpp: bool

    @property
    def alone(self) -> Path:
        """The one file that Android's and iOS's runners get."""
        return self.folder / _TOKENIZER


@contextmanager
def saved(subject: Subject, plan: Blueprint) -> Iterator[Saved | None]:
    """In a temporary folder. None if the model has no tokenizer or processor."""
    with tempfile.TemporaryDirectory() as name:
        yield (
            None
            if subject.processor is None
            else Saved(Path(name), _save(subject, plan, Path(name)))
        )


def write(files: Saved | None, beside: Path) -> Path | None:
    """Returns its folder: the file's, or one named after the file if another tokenizer is there."""
    if files is None:
        warn("The model comes with no tokenizer or processor that loads, so none was written.")
        return None
    found = [path for path in files.folder.rglob("*") if path.is_file()]
    contents = {path.relative_to(files.folder): path.read_bytes() for path in found}
    folder = beside.parent
    if any(_holds_other(folder / name, data) for name, data in contents.items()):
        folder /= f"{beside.stem}-tokenizer"
    for path, data in contents.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / path, lambda file, data=data: file.write(data))  # type: ignore[misc]
    return folder


def _holds_other(path: Path, data: bytes) -> bool:
    return path.exists() and (not path.is_file() or path.read_bytes() != data)


def _save(subject: Subject, plan: Blueprint, folder: Path) -> bool:
    tokenizer, most = subject.tokenizer, plan.most_tokens
    if tokenizer and most:
        tokenizer.model_max_length = most
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
        cut = plan.preprocessing.get("text", {}).get("truncate_at", most)
        if most and cut and cut <= most and "get_max_context_len" not in plan.constants:
            backend.enable_truncation(cut)
    subject.processor.save_pretrained(folder)
    if hasattr(subject.processor, "data_config"):  # timm's is made from the model's config.
        subject.model.config.save_pretrained(folder)
    if subject.model.can_generate():
        # Saving the config itself refuses settings that many checkpoints have.
        settings = subject.model.generation_config.to_json_string(use_diff=True)
        (folder / GENERATION_CONFIG).write_text(settings, "utf-8")
    has_tokens = bool(tokenizer) and plan.reads_text
    return has_tokens and _fit_for_phones(subject, folder / _TOKENIZER)


def _fit_for_phones(subject: Subject, path: Path) -> bool:
    """transformers rewrites some tokenizers as it saves them, into a form that C++ refuses."""
    wanted = subject.tokenizer(_TEXT, add_special_tokens=False).input_ids
    if _loads_in_cpp(path, wanted):
        return True
    source = transformers.utils.cached_file(
        subject.tokenizer.name_or_path,
        _TOKENIZER,
        revision=subject.checkpoint.revision if subject.checkpoint else None,
        _raise_exceptions_for_missing_entries=False,
    )
    if source and _loads_in_cpp(Path(source), wanted):
        shutil.copyfile(source, path)
        return True
    other = "Hugging Face's tokenizers library (Rust; swift-transformers on iOS, DJL on Android)"
    if not path.exists():
        other = "the library that its files are for, such as SentencePiece"
    warn(
        f"ExecuTorch's C++ tokenizer cannot run this tokenizer. On the phone, load it with {other}."
    )
    return False


def _loads_in_cpp(path: Path, wanted: list[int]) -> bool:
    done = subprocess.run(
        [sys.executable, "-c", _TRIAL, path, _TEXT],
        capture_output=True,
        text=True,
        errors="replace",
    )
    return not done.returncode and json.dumps(wanted)[1:-1] in done.stdout
