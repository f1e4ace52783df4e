"""Runs a .pte in another process, so that a native crash is a result and not our end."""

import contextlib
import importlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_KERNELS = {
    b"llama::": "executorch.extension.llm.custom_ops.custom_ops",
    b"quantized_decomposed::": "executorch.kernels.quantized",
}


@dataclass
class Result:
    """One call's outputs, or what went wrong."""

    outputs: list[Any] | None = None
    error: str = ""
    crashed: bool = False


def run(buffer: bytes, calls: Sequence[list[Any]], etdump: Path | None = None) -> list[Result]:
    """Calls `forward` with each list of inputs in turn. A crash is the last result."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.pte").write_bytes(buffer)
        torch.save(list(calls), folder / "calls")
        command = [sys.executable, "-m", __name__, name, *([str(etdump)] if etdump else [])]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        done = (folder / str(number) for number in range(len(calls)))
        results = [Result(**torch.load(path)) for path in done if path.exists()]
    if len(results) < len(calls):
        code, last_line = child.returncode, child.stderr.strip().rpartition("\n")[2]
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}: {last_line}"
        results.append(Result(error=f"the runtime crashed with {how}", crashed=True))
    return results


def _serve(folder: Path, etdump: str | None) -> None:
    from executorch.runtime import Runtime

    buffer = (folder / "model.pte").read_bytes()
    for namespace, module in _KERNELS.items():
        if namespace in buffer:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    program = None
    for number, inputs in enumerate(torch.load(folder / "calls")):
        try:
            program = program or Runtime.get().load_program(buffer, enable_etdump=bool(etdump))
            result: dict[str, Any] = {
                "outputs": list(program.load_method("forward").execute(inputs))
            }
        except RuntimeError as error:
            result, program = {"error": " ".join(str(error).split())}, None
        torch.save(result, folder / "partial")
        (folder / "partial").replace(folder / str(number))
    if etdump and program:
        program.write_etdump_result_to_file(etdump, str(folder / "debug"))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None)
