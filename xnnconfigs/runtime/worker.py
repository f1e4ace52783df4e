"""The process behind `Host`. It loads as a phone does: from a file, with the weight cache on.

Loading from bytes frees nothing, and so hides a read of freed weights.
"""

import contextlib
import copy
import os
import sys
from pathlib import Path
from typing import Any

import torch
from executorch.runtime import Runtime

from xnnconfigs.core.errors import InputError
from xnnconfigs.runtime.loading import load_program


def _serve(runtime: Runtime, folder: Path, loaded: list[Any]) -> None:
    """`loaded` holds the last run's program, if there is one."""
    request = torch.load(folder / "request")
    path, weights = Path(request["program"]), request["weights"] and Path(request["weights"])
    program = loaded.pop() if loaded and request["resumes"] else None
    loaded.clear()
    for library in request["libraries"]:
        with contextlib.suppress(OSError):  # A kernel that is then missing says so itself.
            torch.ops.load_library(library)
    etdump = request["etdump"]
    for number, call in enumerate(request["calls"]):
        result: dict[str, object]
        try:
            program = program or load_program(path, weights, bool(etdump))
            inputs = copy.deepcopy(call["inputs"])  # It may write to one that other calls share.
            result = {"outputs": list(program.load_method(call["method"]).execute(inputs))}
        except (RuntimeError, AttributeError, InputError) as error:
            result, program = {"error": " ".join(str(error).split())}, None
            if lacking := _lacking(runtime, path):
                result = {"error": f"this runtime lacks {lacking}", "is_unavailable": True}
        torch.save(result, folder / "partial")
        (folder / "partial").replace(folder / str(number))
    loaded.append(program)
    if etdump and program:
        program.write_etdump_result_to_file(etdump, str(folder / "debug"))


def _lacking(runtime: Runtime, path: Path) -> str:
    """The backends and kernels that the file names, and that are not registered here."""
    from xnnconfigs.runtime import pte

    needs = pte.needs(path.read_bytes())
    backends = [name for name in needs.backends if not runtime.backend_registry.is_available(name)]
    known = runtime.operator_registry.operator_names
    return ", ".join([*backends, *(name for name in needs.kernels if name not in known)])


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Native code may print.
    # Before any library of kernels, or XNNPACK misjudges the processor.
    runtime = Runtime.get()
    loaded: list[Any] = []
    for line in sys.stdin:
        _serve(runtime, Path(line.removesuffix("\n")), loaded)
        print("done", file=replies, flush=True)
    os._exit(0)  # Unloading torch takes a second, and there is nothing to save.


if __name__ == "__main__":
    main()
