"""The process behind `Host`. It loads as a phone does: from a file, with the weight cache on.

Loading from bytes frees nothing, and so hides a read of freed weights.
"""

import contextlib
import importlib
import os
import sys
from pathlib import Path

import torch
from executorch.runtime import Runtime

_KERNELS = {
    b"llama::": "executorch.extension.llm.custom_ops.custom_ops",
    b"quantized_decomposed::": "executorch.kernels.quantized",
}


def _serve(runtime: Runtime, folder: Path) -> None:
    path, request = folder / "model.pte", torch.load(folder / "request")
    contents = path.read_bytes()
    for namespace, module in _KERNELS.items():
        if namespace in contents:
            importlib.import_module(module)
    del contents
    for library in request["libraries"]:
        with contextlib.suppress(OSError):  # A kernel that is then missing says so itself.
            torch.ops.load_library(library)
    program, etdump = None, request["etdump"]
    for number, call in enumerate(request["calls"]):
        result: dict[str, object]
        try:
            program = program or runtime.load_program(path, enable_etdump=bool(etdump))
            result = {"outputs": list(program.load_method(call["method"]).execute(call["inputs"]))}
        except RuntimeError as error:
            result, program = {"error": " ".join(str(error).split())}, None
        torch.save(result, folder / "partial")
        (folder / "partial").replace(folder / str(number))
    if etdump and program:
        program.write_etdump_result_to_file(etdump, str(folder / "debug"))


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Native code may print.
    # Before any library of kernels, or XNNPACK misjudges the processor.
    runtime = Runtime.get()
    runtime.backend_registry.set_option("XnnpackBackend", {"weight_cache_enabled": True})
    for line in sys.stdin:
        _serve(runtime, Path(line.removesuffix("\n")))
        print("done", file=replies, flush=True)
    os._exit(0)  # Unloading torch takes a second, and there is nothing to save.


if __name__ == "__main__":
    main()
