"""Writes a program's weights to a file of their own."""

import shutil
import tempfile
from pathlib import Path

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.core import marks
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.files import write_atomically
from xnnconfigs.support.constants import Constants

_TAG = "weights"


def send_weights_out(program: ExportedProgram) -> ExecutorchBackendConfig:
    """Tags the weights that delegates will read. The settings send the others after them."""
    for node in Constants(program).data:
        marks.EXTERNAL_FILE.put(node, _TAG)
    return ExecutorchBackendConfig(external_constants=marks.EXTERNAL_FILE.of)


def write(manager: ExecutorchProgramManager, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        manager.write_tensor_data_to_file(folder)
        written = Path(folder, f"{_TAG}.ptd")
        if not written.exists():
            raise InputError(f"the program has no weights to write to {path}")
        with written.open("rb") as source:
            write_atomically(path, lambda file: shutil.copyfileobj(source, file))
