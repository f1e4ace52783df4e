"""What a lowering is asked for, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram

from xnnconfigs.checking.accuracy.summary import Basis
from xnnconfigs.checking.inputs.walk import Effort
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.progress import Progress, silent
from xnnconfigs.core.routine import Linking
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.write import Destination
from xnnconfigs.report.model import Report
from xnnconfigs.runtime.calls import Files
from xnnconfigs.runtime.host import Host
from xnnconfigs.runtime.signature import Names

Programs = ExportedProgram | Mapping[str, ExportedProgram]


@dataclass(frozen=True)
class ModelReference:
    """Calls whose results come from the model itself, in place of its exported programs."""

    trials: list[Trial]
    basis: Basis
    tolerance: float


@dataclass(frozen=True)
class Checks:
    """How far a file is checked. A quantized one is always measured."""

    effort: Effort | None = None
    """Of the walk to the program's boundaries. None leaves it out."""
    inputs: Mapping[str, list[list[Any]]] = field(default_factory=dict)
    reference: ModelReference | None = None
    tolerance: float | None = None
    cpu: str | None = None
    blames: bool = False
    """Whether to rank the layers by their loss even if the file passes."""
    try_out: Callable[[Files, Host], object] | None = None
    """It gets a file that has passed, and may still raise before that is written."""


@dataclass(frozen=True)
class LoweringRequest:
    programs: Mapping[str, ExportedProgram]
    options: Options
    constant_methods: dict[str, Any] | None = None
    backend_config: ExecutorchBackendConfig | None = None
    earlier_partitioners: Sequence[Partitioner] = ()
    generate_etrecord: bool = False
    checks: Checks = Checks()
    destination: Destination | None = None
    progress: Progress = silent
    linking: Linking = field(default_factory=Linking)
    names: Mapping[str, Names] = field(default_factory=dict)
    """Of each method's inputs and outputs, where the programs' own names say nothing."""
    manifest: Callable[[Verdict | None], str] | None = None
    """Returns the manifest: first without a verdict, and then with it, at the same length."""
    publish: Callable[[Report], object] = lambda report: None
    """It gets the report before the work starts, so that it can be read after an error too."""

    @property
    def methods(self) -> list[str]:
        names = (*self.programs, *self.linking.routines)
        return [name for name in names if name not in self.linking.hidden]


@dataclass(frozen=True)
class LoweringResult:
    manager: ExecutorchProgramManager
    report: Report
    verdict: Verdict


def by_method(program: Programs) -> dict[str, ExportedProgram]:
    programs = dict(program) if isinstance(program, Mapping) else {"forward": program}
    for method in programs.values():
        require_program(method)
    return programs


def require_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"Expected a program from torch.export, not {type(program).__name__}.")


def require_a_loss(options: Options) -> None:
    """For a flow that makes the file. `verify` of an earlier one takes these by themselves."""
    if options.is_lossy:
        return
    if options.settings.samples:
        raise InputError("calibration gives samples to quantize, so it needs quantize.")
    if options.settings.quantization.max_loss:
        raise InputError("max_loss limits what quantizing may lose, so it needs quantize.")
