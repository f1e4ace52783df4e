"""Reads users' files, and names what is wrong with bad ones."""

import logging
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from xnnconfigs.compat.messages import unregistered_in
from xnnconfigs.compat.versions import SUPPORTED
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.files import head_of, is_pte, require_pte

T = TypeVar("T")


def check_pt2(path: Path) -> None:
    """Needs no torch, so that a slip is answered at once."""
    head, wanted = head_of(path), "a .pt2 from torch.export.save"
    if is_pte(head):
        raise InputError(f"{path} is an ExecuTorch .pte, not {wanted}")
    if head[8:9] == b"{" or head.startswith(b"\x80"):
        raise InputError(f"{path} is a checkpoint of weights, not {wanted}")
    if not head.startswith(b"PK"):
        raise InputError(f"{path} is not {wanted}")
    try:
        with zipfile.ZipFile(path) as archive:
            names, damaged = archive.namelist(), archive.testzip()
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged") from error
    if damaged:
        raise InputError(f"{path} is damaged: {damaged} fails its checksum")
    if not any(re.search(r"models/.*\.json$|serialized_exported_program", n) for n in names):
        is_checkpoint = any(name.endswith("data.pkl") for name in names)
        kind = "a checkpoint from torch.save or TorchScript" if is_checkpoint else "a zip archive"
        raise InputError(f"{path} is {kind}, not {wanted}")


def _saved_by(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        texts = (archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        found = next(
            filter(None, (re.search(rb'"torch_version": ?"(.*?)"', t) for t in texts)), None
        )
    return found[1].decode() if found else ""


class _Errors(logging.Filter):
    """torch logs the real error, and raises one that points at the log."""

    def __init__(self) -> None:
        super().__init__()
        self.caught: list[BaseException] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            self.caught.append(record.exc_info[1])
        return False


def load_program(path: Path) -> Any:
    import executorch.exir  # noqa: F401  It registers the quantization ops.
    import torch

    errors, logger = _Errors(), logging.getLogger("torch.export")
    logger.addFilter(errors)
    try:
        with path.open("rb") as file:  # torch refuses a path with another suffix.
            return torch.export.load(file)
    except Exception as error:
        raise InputError(_why_not_loaded(path, [*errors.caught, error][0])) from error
    finally:
        logger.removeFilter(errors)


def _why_not_loaded(path: Path, error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while deeper := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(deeper)
    if missing := unregistered_in(" ".join(map(str, chain))):
        hint = "Name the module that defines it with --import."
        return f"{path} uses {missing}, which is not registered. {hint}"
    version = _saved_by(path)
    if version and not version.startswith(f"{SUPPORTED['torch']}."):
        return f"{path} was saved by torch {version}. Export it again with {SUPPORTED['torch']}."
    return f"cannot load {path}: {type(chain[-1]).__name__}: {chain[-1]}"


def load_inputs(path: Path) -> Any:
    head_of(path)
    import torch

    try:
        inputs = torch.load(path, weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is not a torch.save of tensors") from error
    if not isinstance(inputs, torch.Tensor | tuple | list | dict):
        raise InputError(f"{path} holds a {type(inputs).__name__}, not a call's inputs")
    return inputs


def read_pte(path: Path, parse: Callable[[bytes], T]) -> T:
    require_pte(path)
    data = path.read_bytes()
    try:
        return parse(data)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is truncated or damaged") from error


def check_written(program: Path, weights: Path | None) -> None:
    from xnnconfigs.runtime import pte

    read_pte(program, pte.delegates)
    if weights and not re.match(rb"(?s).{4}FT\d\d", head_of(weights)):
        raise InputError(f"{weights} is not an ExecuTorch .ptd")


def load_samples(path: Path) -> Any:
    samples = load_inputs(path)
    if not isinstance(samples, list | tuple | dict):
        raise InputError(f"{path} holds one tensor, not a list with the inputs of each call")
    return samples
