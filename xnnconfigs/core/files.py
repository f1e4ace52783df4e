"""Writes users' files without risk."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from xnnconfigs.core.errors import InputError


def check_writable(path: Path, source: Path | None = None) -> None:
    """Asked before the long work."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing or read-only")
    if source and path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"cannot write {path}: it is the input")


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """An existing file is replaced only by a complete one."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            with path.open("wb") as file:
                write(file)
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".xnnconfigs-") as folder:
            partial = Path(folder, "partial")
            with partial.open("wb") as file:
                write(file)
            partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
