"""Writes a .pte and its .ptd, so that no earlier file is lost and no two files are mismatched."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.analysis.program_state import Constants
from xnnconfigs.compat.segments import replace_string, weight_files
from xnnconfigs.core import marks
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.files import check_writable, staged
from xnnconfigs.runtime import manifest
from xnnconfigs.runtime.calls import Files


@dataclass(frozen=True)
class Destination:
    program: Path
    weights: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.program, self.weights] if self.weights else [self.program]

    def check(self, *sources: Path) -> None:
        """Asked before the long work."""
        for path in self.paths:
            check_writable(path, *sources)
        if self.weights and self.weights.resolve() == self.program.resolve():
            raise InputError(f"cannot write both the program and its weights to {self.program}")

    def beside(self, suffix: str) -> "Destination":
        """For a second file of the same model."""
        other = Destination(*(path.with_stem(f"{path.stem}-{suffix}") for path in self.paths))
        other.check()
        return other

    @contextmanager
    def staged(self, manager: ExecutorchProgramManager) -> Iterator[Files]:
        """The files are complete inside the block, and take their places if it ends well."""
        with ExitStack() as stack:
            program = stack.enter_context(staged(self.program, manager.write_to_file))
            if not self.weights:
                yield Files(program)
                return
            write = weight_files(manager).get(marks.OUR_FILE)
            if write is None:
                raise InputError(f"the program has no weights to write to {self.weights}")
            yield Files(program, stack.enter_context(staged(self.weights, write)))


@contextmanager
def temporary_files(manager: ExecutorchProgramManager) -> Iterator[Files]:
    with tempfile.TemporaryDirectory() as folder:
        program, weights = Path(folder, "model.pte"), None
        with program.open("wb") as file:
            manager.write_to_file(file)
        for write in weight_files(manager).values():
            weights = Path(folder, "weights.ptd")
            with weights.open("wb") as file:
                write(file)
        yield Files(program, weights)


def send_weights_out(programs: Iterable[ExportedProgram]) -> ExecutorchBackendConfig:
    """Tags the weights that delegates will read. The settings send the others after them."""
    for program in programs:
        for node in Constants(program).data:
            marks.EXTERNAL_FILE.put(node, marks.OUR_FILE)
    return ExecutorchBackendConfig(external_constants=marks.EXTERNAL_FILE.of)


def rewrite_manifest(manager: ExecutorchProgramManager, files: Files, text: str) -> None:
    """Changes the manifest in a file that is already staged, and in its manager."""
    offset = replace_string(manager, manifest.METHOD, text)
    with files.program.open("r+b") as file:
        file.seek(offset)
        file.write(text.encode())
