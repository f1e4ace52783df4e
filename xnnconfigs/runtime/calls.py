"""What goes to a runtime, and what comes back."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class CallResult:
    """One call's outputs, or what went wrong."""

    outputs: list[Any] | None = None
    error: str = ""
    crashed: bool = False
    is_unavailable: bool = False  # This runtime lacks a kernel or a backend that the file needs.


HANGS = CallResult(error="a loop does not end, though it does in eager PyTorch")


@dataclass
class Call:
    inputs: list[Any]
    method: str = "forward"


@dataclass(frozen=True)
class Files:
    program: Path
    weights: Path | None = None


def as_file(pte: bytes | Path, folder: Path) -> Path:
    """Returns the absolute path of a .pte. Bytes are first written into the folder."""
    if isinstance(pte, Path):
        return pte.resolve()
    (folder / "model.pte").write_bytes(pte)
    return folder / "model.pte"


def crash(exit_code: int, log: str) -> CallResult:
    if exit_code < 0:
        how = signal.Signals(-exit_code).name
    else:
        last_line = log.strip().rpartition("\n")[2]
        how = f"exit code {exit_code}: {last_line}"
    return CallResult(error=f"the runtime crashed with {how}", crashed=True)


POISON = {"MALLOC_PERTURB_": "127", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
"""glibc then overwrites fresh and freed memory, so that reading either goes wrong every time."""
