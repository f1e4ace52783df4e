"""Tells users' files apart, and writes them without risk."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xnnconfigs.core.errors import InputError

_CHECKPOINTS = (".safetensors", ".pt", ".pt2", ".pth", ".ckpt", ".gguf", ".onnx", ".h5")


def check_writable(path: Path, *sources: Path) -> None:
    """Asked before the long work. A source may be a folder, all of whose files are inputs."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")
    if not path.is_file():
        return
    for source in sources:
        if source.is_file() and path.samefile(source):
            raise InputError(f"cannot write {path}: it is the input")
        within = source.rglob("*") if source.is_dir() else ()
        if any(each.is_file() and path.samefile(each) for each in within) and not _is_output(path):
            raise InputError(f"cannot write {path}: it is a part of the input. Name another file.")
    if path.suffix in _CHECKPOINTS and not _is_output(path):
        raise InputError(
            f"cannot write {path}: that would replace a checkpoint. Name another file."
        )


def _is_output(path: Path) -> bool:
    """Whether it is empty, or a .pte or .ptd, whatever its name."""
    with path.open("rb") as file:
        return re.match(rb"(?s)$|.{4}[EF]T\d\d", file.read(8)) is not None


@contextmanager
def staged(path: Path, write: Callable[[IO[bytes]], object]) -> Iterator[Path]:
    """Yields the complete file under another name. If the block ends well, it replaces `path`."""
    is_device = path.exists() and not path.is_file()  # A device or a pipe must not be replaced.
    with _reported(path):
        target = path.resolve()
        folder = tempfile.TemporaryDirectory(
            prefix=".xnnconfigs-", dir=None if is_device else target.parent
        )
    with folder:
        partial = Path(folder.name, "partial")
        with _reported(path), partial.open("wb") as file:
            write(file)
        yield partial
        with _reported(path):
            if is_device:
                with partial.open("rb") as source, path.open("wb") as device:
                    shutil.copyfileobj(source, device)
                return
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """An existing file is replaced only by a complete one, which gets its file mode."""
    with staged(path, write):
        pass


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def head_of(path: Path) -> bytes:
    """Returns a file's first bytes, by which its format is known."""
    try:
        with path.open("rb") as file:
            head = file.read(16)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise InputError(f"{path} is empty")
    return head


def is_pte(head: bytes) -> bool:
    return re.match(rb"(?s).{4}ET\d\d", head) is not None


def require_pte(path: Path) -> None:
    if not is_pte(head := head_of(path)):
        kind = "a .pt2 or another zip archive, " if head.startswith(b"PK") else ""
        raise InputError(f"{path} is {kind}not an ExecuTorch .pte")
