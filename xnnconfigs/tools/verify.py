"""Runs a lowered program against eager PyTorch, and finds the config behind a mismatch."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from xnnconfigs.analysis.inputs import flat
from xnnconfigs.checking import proof
from xnnconfigs.checking.accuracy import Accuracy
from xnnconfigs.checking.checker import Check, Checker
from xnnconfigs.checking.trials import Trials
from xnnconfigs.checking.walk import FULL
from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.core.text import printable
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner, options_of
from xnnconfigs.lowering.pipeline import Pipeline, Programs, Progress, by_method
from xnnconfigs.runtime import toolchain
from xnnconfigs.runtime.host import Host

_LISTED = 12


@dataclass(frozen=True)
class Verification:
    """True if every check that could run holds."""

    checks: list[Check]
    culprit: str | None = None
    """The config whose switching off cures the fault."""
    accuracy: Accuracy | None = None
    """With `quantize`, this is against the float model, and the checks against the quantized."""

    def __bool__(self) -> bool:
        return all(check.holds for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which docs/cli.md describes."""
        return {
            "holds": bool(self),
            "checks": [asdict(check) for check in self.checks],
            "culprit": self.culprit,
            "accuracy": self.accuracy and self.accuracy.to_dict(),
        }

    def __str__(self) -> str:
        shown = self.checks
        if len(shown) > _LISTED:  # A long walk is summed up.
            shown = [*shown[:2], *(check for check in shown[2:] if not check.holds)][:_LISTED]
        lines = [f"{check.status:9}{check.label}: {check.detail}" for check in shown]
        if len(shown) < len(self.checks):
            right = sum(check.status == "ok" for check in self.checks)
            lines.append(f"In all, {right} of {len(self.checks)} calls are right.")
        if self.culprit:
            lines.append(f"At fault: config {self.culprit}. With it disabled, all checks hold.")
        elif not all(check.holds for check in self.checks if check.label != "accuracy"):
            lines.append("Switching configs off does not cure it, so look at the fallback kernels.")
        if self.accuracy:
            lines += str(self.accuracy).splitlines()
        return "\n".join(map(printable, lines))


def verify(
    program: Programs,
    inputs: Iterable[Any] | Mapping[str, Iterable[Any]] = (),
    *,
    tolerance: float | None = None,
    cpu: str | None = None,
    progress: Progress = lambda step: None,
    **options: Any,
) -> Verification:
    """Compares `lower(program, **options)` with eager PyTorch, loaded as a phone loads it.

    It tries the example and each call in `inputs`, and walks to the program's boundaries: the ends
    of each dynamic range, each data-dependent size, and each threshold among its positions. For
    several methods, `program` and `inputs` are dicts by method. `tolerance` is a share of the
    largest output. `cpu` runs it on an emulated Arm: "neon", "dotprod", "i8mm" or "sme".
    """
    partitioner = ExtendedXnnpackPartitioner(**options)
    return verified(program, partitioner, inputs, tolerance, cpu, progress)


def verified(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner,
    inputs: Iterable[Any] | Mapping[str, Iterable[Any]],
    tolerance: float | None,
    cpu: str | None,
    progress: Progress,
) -> Verification:
    programs = by_method(program)
    pipeline = Pipeline(programs, partitioner, progress=progress)
    given = _by_method(pipeline, inputs)
    for method, each in programs.items():
        if not (
            each.example_inputs or given.get(method) or options_of(partitioner).request.samples
        ):
            raise InputError("the program has no example inputs, so give some")
    if cpu:
        progress("readying the Arm runtime")
        toolchain.ready(cpu)
    with Host() as host:
        if not cpu:
            host.start()
        lowered = pipeline.run()
        progress("checking against eager")
        trials, checker = Trials(lowered.job, programs, not cpu), Checker(host, tolerance, cpu=cpu)
        trials.add_samples()
        trials.add_walk(given, FULL)
        verdict, culprit = proof.judged(checker, lowered, trials.accepted), None
        if verdict.fault:
            culprit = proof.config_at_fault(pipeline, lowered.job, checker, trials.accepted)
    # A file that this runtime cannot load is not verified.
    checks = [
        Check(check.label, "error", check.detail) if check.status == "skipped" else check
        for check in verdict.checks
    ]
    accuracy = verdict.accuracy and verdict.accuracy.with_blame(lowered.job.plan, progress)
    if accuracy and accuracy.is_ruined and lowered.job.options.request.samples:
        checks.append(Check("accuracy", "mismatch", accuracy.verdict))
    return Verification(checks + trials.skipped, culprit, accuracy)


def _by_method(
    pipeline: Pipeline, inputs: Iterable[Any] | Mapping[str, Iterable[Any]]
) -> dict[str, list[list[Any]]]:
    programs = pipeline.programs
    if not isinstance(inputs, Mapping):
        calls = list(inputs)
        if calls and len(programs) > 1:
            raise InputError("With several methods, inputs takes a dict of calls by method.")
        inputs = {next(iter(programs)): calls}
    for method in inputs.keys() - programs.keys():
        raise InputError(unknown("method", method, programs))
    return {name: [flat(programs[name], call) for call in calls] for name, calls in inputs.items()}
