"""Loads a .pte into this process as a phone does: from a file, with XNNPACK's weight cache on."""

import importlib
import mmap
import struct
from pathlib import Path

from executorch.runtime import Program, Runtime

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.files import require_pte

_KERNELS = {
    b"llama::": "executorch.extension.llm.custom_ops.custom_ops",
    b"quantized_decomposed::": "executorch.kernels.quantized",
}
_AS_ON_A_PHONE: dict[str, dict[str, bool | int | str]] = {
    "XnnpackBackend": {"weight_cache_enabled": True}
}


def import_kernels(path: Path) -> None:
    """Imports the libraries of kernels that a file names."""
    Runtime.get()  # Before any of them, or XNNPACK misjudges the processor.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        has_segments = contents[8:10] == b"eh"  # The weights then come after the program.
        end = (
            struct.unpack_from("<Q", contents, 16)[0]
            if has_segments and len(contents) >= 24
            else len(contents)
        )
        for namespace, module in _KERNELS.items():
            if contents.find(namespace, 0, end) >= 0:
                importlib.import_module(module)


def load_program(path: Path, weights: Path | None = None, etdump: bool = False) -> Program:
    require_pte(path)
    import_kernels(path)
    try:
        return Runtime.get().load_program(
            path, enable_etdump=etdump, data_path=weights, backend_options=_AS_ON_A_PHONE
        )
    except RuntimeError as error:
        files = " or ".join(str(each) for each in (path, weights) if each)
        raise InputError(f"{files} is truncated or damaged: {error}") from error
