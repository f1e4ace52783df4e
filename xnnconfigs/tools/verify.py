"""Runs a lowered program against eager PyTorch, and finds the config behind a mismatch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchBackendConfig

from xnnconfigs.analysis.inputs import flat
from xnnconfigs.checking.accuracy.summary import Accuracy
from xnnconfigs.checking.inputs.walk import FULL
from xnnconfigs.checking.verdict import NOT_TAKEN, Check, Outcome, Verdict
from xnnconfigs.core.errors import InputError, printable, unknown
from xnnconfigs.core.progress import Progress
from xnnconfigs.pipeline import run
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import Checks, LoweringRequest, Programs, by_method, require_a_loss
from xnnconfigs.pipeline.verify import verdict_on_earlier
from xnnconfigs.runtime.calls import Files
from xnnconfigs.tools import files

_LISTED = 12


@dataclass(frozen=True)
class Verification:
    """True if the file was checked, and passed."""

    verdict: Verdict
    is_bisected: bool = True

    @property
    def checks(self) -> list[Check]:
        """One for each call, and one for the accuracy if that is over its limit."""
        accuracy = self.accuracy
        if not accuracy or not accuracy.is_over_limit:
            return self.verdict.checks
        return [*self.verdict.checks, Check("accuracy", "mismatch", accuracy.problem)]

    @property
    def culprit(self) -> str | None:
        """The config whose switching off cures the fault."""
        return self.verdict.culprit

    @property
    def accuracy(self) -> Accuracy | None:
        """What quantizing has lost. The checks compare with the quantized model."""
        return self.verdict.accuracy

    @property
    def why_not_measured(self) -> str:
        """Why the file could not be checked, or nothing."""
        return self.verdict.why_not_measured

    @property
    def outcome(self) -> Outcome:
        """Whether it passed, failed or was not measured."""
        return self.verdict.outcome

    def __bool__(self) -> bool:
        return self.outcome is Outcome.PASSED

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which docs/cli.md describes."""
        return {
            "holds": bool(self),
            "outcome": self.outcome,
            "why_not_measured": self.why_not_measured,
            "checks": [asdict(check) for check in self.checks],
            "culprit": self.culprit,
            "accuracy": self.accuracy and self.accuracy.to_dict(),
        }

    def __str__(self) -> str:
        shown = self.checks
        if len(shown) > _LISTED:  # A long walk is summed up.
            shown = [*shown[:2], *(check for check in shown[2:] if not check.holds)][:_LISTED]
            shown += [check for check in self.checks[2:] if check.detail == NOT_TAKEN]
        lines = [f"{check.status:9}{check.label}: {check.detail}" for check in shown]
        if len(shown) < len(self.checks):
            right = sum(check.status == "ok" for check in self.checks)
            lines.append(f"In all, {right} of {len(self.checks)} calls are right.")
        if self.culprit:
            lines.append(f"At fault: config {self.culprit}. With it disabled, all checks hold.")
        elif self.is_bisected and self.verdict.fault:
            lines.append("Switching configs off does not cure it, so look at the fallback kernels.")
        if self.accuracy:
            lines += str(self.accuracy).splitlines()
        if self.outcome is Outcome.NOT_MEASURED:
            lines.append(f"Not measured: {self.why_not_measured}.")
        return "\n".join(map(printable, lines))


def verify(
    program: Programs,
    inputs: Iterable[Any] | Mapping[str, Iterable[Any]] = (),
    *,
    pte: str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    cpu: str | None = None,
    backend_config: ExecutorchBackendConfig | None = None,
    progress: Progress = lambda step: None,
    **options: Any,
) -> Verification:
    """Compares `lower(program, **options)` with eager PyTorch, loaded as a phone loads it.

    It tries the example and each call in `inputs`, and walks to the program's boundaries: the ends
    of each dynamic range, each data-dependent size, and each threshold among its positions. For
    several methods, `program` and `inputs` are dicts by method. `tolerance` is a share of the
    largest output. `cpu` runs it on an emulated Arm: "neon", "dotprod", "i8mm" or "sme".
    With `pte`, it checks that file instead, and `weights` names its .ptd.
    """
    request = LoweringRequest(by_method(program), Options.of(**options), None, backend_config)
    given = _by_method(request, inputs)
    for method, each in request.programs.items():
        if not (each.example_inputs or given.get(method) or request.options.settings.samples):
            raise InputError("the program has no example inputs, so give some")
    checks = Checks(FULL, given, tolerance=tolerance, cpu=cpu, blames=True)
    request = replace(request, checks=checks, progress=progress)
    if pte is None:
        if weights is not None:
            raise InputError("weights names the .ptd of an earlier file, so it needs pte.")
        require_a_loss(request.options)
        return Verification(run.run(request).verdict, is_bisected=True)
    if request.options.strict:
        raise InputError("strict is for a new lowering, so use it without pte.")
    earlier = Files(Path(pte), None if weights is None else Path(weights))
    files.check_written(earlier.program, earlier.weights)
    return Verification(verdict_on_earlier(request, earlier), is_bisected=False)


def _by_method(
    request: LoweringRequest, inputs: Iterable[Any] | Mapping[str, Iterable[Any]]
) -> dict[str, list[list[Any]]]:
    programs = request.programs
    if not isinstance(inputs, Mapping):
        calls = list(inputs)
        if calls and len(programs) > 1:
            raise InputError("With several methods, inputs takes a dict of calls by method.")
        inputs = {next(iter(programs)): calls}
    for method in inputs.keys() - programs.keys():
        raise InputError(unknown("method", method, programs))
    return {name: [flat(programs[name], call) for call in calls] for name, calls in inputs.items()}
