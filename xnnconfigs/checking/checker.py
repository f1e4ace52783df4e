"""Makes calls on a finished file, and judges its outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.checking import comparison
from xnnconfigs.checking.accuracy import Accuracy, Comparison
from xnnconfigs.checking.comparison import Difference, difference
from xnnconfigs.checking.eager import Eager, rounds_its_input
from xnnconfigs.lowering.job import Job
from xnnconfigs.runtime import arm
from xnnconfigs.runtime.calls import Call, Result
from xnnconfigs.runtime.host import Host

_NOISY_RUNS = 3
_NOISE_MARGIN = 3


@dataclass(frozen=True)
class Check:
    """One call, and how it went."""

    label: str
    status: Literal["ok", "mismatch", "error", "crash", "skipped"]
    detail: str

    @property
    def holds(self) -> bool:
        return self.status in ("ok", "skipped")


@dataclass(frozen=True)
class Trial:
    """A call, and what the float model gives for it in eager PyTorch."""

    label: str
    call: Call
    wanted: Sequence[Any]
    is_checked: bool = True
    """Whether the lowering is checked on it. Those that are not must come last."""
    is_measured: bool = False
    """Whether a quantized file's accuracy is measured on it."""
    meanings: Sequence[outputs.Meaning | None] | None = None
    """Of its outputs. By default they are read from the graph."""


@dataclass(frozen=True)
class Files:
    program: Path
    weights: Path | None = None


@dataclass
class Verdict:
    checks: list[Check] = field(default_factory=list)
    accuracy: Accuracy | None = None

    @property
    def fault(self) -> Check | None:
        return next((check for check in self.checks if not check.holds), None)

    @property
    def summary(self) -> str:
        right = sum(check.status == "ok" for check in self.checks)
        if any(check.status == "skipped" for check in self.checks):
            return "could not check the file on this machine"
        return f"checked {right} call{'s' * (right != 1)} against eager"


@dataclass(frozen=True)
class Checker:
    host: Host
    tolerance: float | None = None
    """For all outputs. By default it goes by their dtype, and by whether inputs are rounded."""
    float_tolerance: float | None = None
    """The same, but it does not apply where activations are rounded."""
    cpu: str | None = None

    def verdict(self, job: Job, files: Files, trials: Sequence[Trial]) -> Verdict:
        """A quantized file is held to the quantized model, and that model's source to `trials`."""
        checked = [trial for trial in trials if trial.is_checked]
        wanted, models = [trial.wanted for trial in checked], job.originals
        if job.plan.methods:  # Eager runs first, so that it never holds memory beside the runtime.
            floats = {str(method.name): method.float_model for method in job.plan.methods}
            checks = self._compared(checked, self._run(floats, checked), wanted, floats)
            if not all(check.holds for check in checks):
                return Verdict(checks)
            models = {str(m.name): m.quantized_model for m in job.plan.methods if m.quantized_model}
            wanted = self._run(models, checked)
        calls = [trial.call for trial in trials]
        if self.cpu:
            results = arm.run(files.program, calls, self.cpu, weights=files.weights)
        else:
            results = self.host.run(files.program, calls, weights=files.weights)
        failed = [
            Check(trial.label, _status_of(result), result.error)
            for trial, result in zip(trials, results, strict=False)
            if result.outputs is None
        ]
        got = [result.outputs for result in results[: len(checked)]]
        got = got[: got.index(None)] if None in got else got  # The state is unknown from there on.
        checks = self._compared(checked[: len(got)], got, wanted[: len(got)], models)
        is_measured = job.plan.methods and not failed
        return Verdict(checks + failed, _accuracy(job, trials, results) if is_measured else None)

    def traced_rightly(self, job: Job, trials: Sequence[Trial]) -> bool:
        """Whether the programs gave what `trials` want before any rewrite."""
        got, wanted = self._run(job.originals, trials), [trial.wanted for trial in trials]
        return all(check.holds for check in self._compared(trials, got, wanted, job.originals))

    def _run(
        self, methods: Mapping[str, Snapshot], trials: Sequence[Trial], seed: int | None = None
    ) -> list[Any]:
        eager = Eager(methods, not self.cpu, seed)
        return [eager.call(trial.call) for trial in trials]

    def _compared(
        self,
        trials: Sequence[Trial],
        got: Sequence[Any],
        wanted: Sequence[Any],
        methods: Mapping[str, Snapshot],
    ) -> list[Check]:
        """A difference is no fault if noise in the last digits moves eager's result as much."""
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = comparison.QUANTIZED if _rounds(methods) else self.float_tolerance
        found = [difference(*pair, tolerance) for pair in zip(got, wanted, strict=True)]
        for seed in range(_NOISY_RUNS if self.tolerance is None else 0):
            doubtful = [at for at, each in enumerate(found) if each.problem]
            if not doubtful:
                break
            if not seed:
                exact = (
                    wanted if _rounds(methods) else self._run(methods, trials[: doubtful[-1] + 1])
                )
            try:
                noisy = self._run(methods, trials[: doubtful[-1] + 1], seed)
            except (RuntimeError, IndexError):  # The noise has broken an assertion.
                continue
            for at in doubtful:
                if found[at].error <= _NOISE_MARGIN * difference(noisy[at], exact[at], 0).error:
                    found[at] = Difference(found[at].error)
        return [
            Check(trial.label, "mismatch", each.problem)
            if each.problem
            else Check(trial.label, "ok", f"error {each.error:.1e}")
            for trial, each in zip(trials, found, strict=True)
        ]


def _status_of(result: Result) -> Literal["crash", "skipped", "error"]:
    return "crash" if result.crashed else "skipped" if result.is_unavailable else "error"


def _rounds(methods: Mapping[str, Snapshot]) -> bool:
    """Whether any activation is rounded to 8 bits."""
    nodes = (node for method in methods.values() for node in method.graph.nodes)
    return any(fx.is_quantization(node) or rounds_its_input(node) for node in nodes)


def _accuracy(job: Job, trials: Sequence[Trial], results: Sequence[Result]) -> Accuracy | None:
    sizes = outputs.vocabularies(job.originals.values())
    meanings = {
        name: [outputs.meaning_of(result, sizes) for result in method.results]
        for name, method in job.originals.items()
    }
    comparisons = [
        Comparison(t.call.method, result.outputs, t.wanted, t.meanings or meanings[t.call.method])
        for t, result in zip(trials, results, strict=True)
        if t.is_measured and result.outputs is not None
    ]
    return Accuracy.of(comparisons, job.options.request.recipe.max_loss) if comparisons else None
