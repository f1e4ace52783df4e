"""Finds the tokenizer or processor that was written with a file, among other models' files."""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from xnnconfigs.core.errors import InputError, printable
from xnnconfigs.hub.processors import AUTO_CLASSES
from xnnconfigs.runtime.manifest import Manifest

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Preprocessors:
    processor: Any = None
    generation_config: Any = None


def digest(path: Path) -> str:
    """Line ends do not count, since git may change them."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def digests(folder: Path) -> dict[str, str]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): digest(path) for path in files}


def load(program: Path, manifest: Manifest, trust_remote_code: bool = False) -> Preprocessors:
    """It loads a copy of just those files, since transformers reads all that a folder holds."""
    if not manifest.processor_files:
        return Preprocessors()
    names = list(manifest.processor_files)
    leaves_the_folder = any(Path(name).anchor or ".." in Path(name).parts for name in names)
    if leaves_the_folder or manifest.processor_class not in AUTO_CLASSES:
        raise InputError(f"The manifest of {program} is damaged.")
    source = _folder_of(program, manifest)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, Path(folder, name))
        auto_class = getattr(transformers, str(manifest.processor_class))
        try:
            processor = auto_class.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            advice = "If you trust it, pass --trust-remote-code (trust_remote_code=True)."
            raise InputError(
                f"The processor of {program} runs code of its own. {advice}"
            ) from error
        has_config = GENERATION_CONFIG in names
        config = transformers.GenerationConfig.from_pretrained(folder) if has_config else None
    return Preprocessors(processor, config)


def _folder_of(program: Path, manifest: Manifest) -> Path:
    def lacking(folder: Path) -> list[str]:
        files = manifest.processor_files.items()
        return [n for n, sha in files if not (folder / n).is_file() or digest(folder / n) != sha]

    folders = [program.parent, *sorted(program.parent.glob("*-tokenizer"))]
    lacks = {folder: lacking(folder) for folder in folders}
    best = min(lacks, key=lambda folder: len(lacks[folder]))
    if names := lacks[best]:
        raise InputError(
            printable(
                f"{program} needs the {' and '.join(names)} that export wrote with it, and "
                f"{best} holds none, or another model's. Copy them beside the file."
            )
        )
    return best
