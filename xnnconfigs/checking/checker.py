"""The one check: makes calls on a finished file, and gives the verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

import torch

from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.outputs import Measured
from xnnconfigs.checking.accuracy import measuring
from xnnconfigs.checking.accuracy.measuring import Models, Tensors
from xnnconfigs.checking.accuracy.summary import Accuracy, Basis, Pair
from xnnconfigs.checking.compare.earlier import EarlierFile
from xnnconfigs.checking.compare.outputs import OutputComparer
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import Check, Verdict
from xnnconfigs.core import heap
from xnnconfigs.runtime import arm
from xnnconfigs.runtime.calls import CallResult, Files
from xnnconfigs.runtime.host import Host

_LARGE_FILE = 10**8
_SECONDS_TO_START, _EMULATION = 60, 10


@dataclass(frozen=True)
class Stages:
    """The model on its way to the file, by method."""

    exported: Models
    floats: Models = field(default_factory=dict)  # Just before it was quantized.
    quantized: Models = field(default_factory=dict)


@dataclass(frozen=True)
class Checker:
    host: Host
    trials: Sequence[Trial]
    basis: Basis
    max_loss: float | None = None
    tolerance: float | None = None
    float_tolerance: float | None = None
    cpu: str | None = None

    def verdict(self, stages: Stages, files: Files) -> Verdict:
        """A quantized file is held to the quantized model, and its source to the trials."""
        checked = self._checked
        comparer, wanted = self._comparer(stages.exported), [trial.wanted for trial in checked]
        if stages.quantized:  # Eager runs first, so that it never holds memory beside the runtime.
            if (rewritten := Verdict(self.agreement_of(stages.floats))).fault:
                return rewritten
            comparer = self._comparer(stages.quantized)
            wanted = [*comparer.run(checked)]
        results = self._run(files)
        got = [result.outputs for result in results[: len(checked)]]
        got = got[: got.index(None)] if None in got else got  # The state is unknown from there on.
        checks = comparer.checks(checked[: len(got)], got, wanted[: len(got)])
        checks += self._judged(results, bool(stages.quantized))
        verdict = self._with_failures(checks, results)
        if not stages.quantized or any(not check.holds for check in verdict.checks[len(checks) :]):
            return verdict
        if verdict.why_not_measured:
            return replace(verdict, accuracy=self.accuracy_in_eager(stages))
        returned = [result.outputs or () for result in results]
        unnamed = [trial for trial in self.trials if trial.meanings is None]
        pairs = chain(
            measuring.pairs_from_file(stages.floats, self.trials, returned),
            self._in_eager(stages, unnamed, Tensors.of(stages.floats).hidden),
        )
        return replace(verdict, accuracy=self._accuracy(pairs, stages))

    def verdict_by_loss(self, exported: Models, files: Files) -> Verdict:
        """For a quantized file whose quantized model is not at hand."""
        results = self._run(files)
        if (verdict := self._with_failures([], results)).checks:
            return verdict
        got = [result.outputs or () for result in results]
        checks = self._comparer(exported).shape_checks(self.trials, got)
        if Verdict(checks).fault:
            return Verdict(checks)
        checks = EarlierFile(exported, self.trials, got, not self.cpu).checks()
        pairs = measuring.pairs_from_file(exported, self.trials, got)
        return Verdict(checks, Accuracy.of(pairs, self.basis, self.max_loss))

    def verdict_on_export(
        self, exported: Models, files: Files, is_quantized: bool, is_lossy: bool
    ) -> Verdict:
        """For a file that was exported earlier. A quantized one is judged by its loss."""
        results = self._run(files)
        if (verdict := self._with_failures([], results)).checks:
            return verdict
        got, checked = [result.outputs or () for result in results], self._checked
        comparer, first = self._comparer(exported), got[: len(checked)]
        judged = self._judged(results, is_lossy)
        if not is_quantized:
            return Verdict(comparer.checks(checked, first, [t.wanted for t in checked]) + judged)
        if (verdict := Verdict(comparer.shape_checks(checked, first) + judged)).fault:
            return verdict
        accuracy = Accuracy.of(
            measuring.pairs_from_file(exported, self.trials, got), self.basis, self.max_loss
        )
        why = "" if accuracy else "no output can be compared with the float model's"
        return replace(verdict, accuracy=accuracy, why_not_measured=why)

    def accuracy_in_eager(self, stages: Stages) -> Accuracy | None:
        pairs = self._in_eager(stages, self.trials, Tensors.of(stages.floats).all)
        return self._accuracy(pairs, stages)

    def _judged(self, results: Sequence[CallResult], is_lossy: bool) -> list[Check]:
        found = []
        for trial, result in zip(self.trials, results, strict=False):
            if trial.judge and result.outputs is not None:
                with torch.no_grad():
                    problem = trial.judge(result.outputs, is_lossy)
                found.append(Check(trial.label, "mismatch" if problem else "ok", problem))
        return found

    def _accuracy(self, pairs: Iterable[Pair], stages: Stages) -> Accuracy | None:
        """Rounding swaps close ranks, and so the rows of all that a top-k has picked.

        A model that fails is therefore measured again with the float model's picks. What those
        are picked from then counts too.
        """
        accuracy = Accuracy.of(pairs, self.basis, self.max_loss)
        if not accuracy or not accuracy.is_over_limit:
            return accuracy
        tensors = Tensors.of(stages.floats).all
        ranked = {name: outputs.ranked_sources(model) for name, model in stages.floats.items()}
        if not any(ranked.values()):
            return accuracy
        tensors = {name: tensors[name] + ranked[name] for name in tensors}
        models = stages.floats, stages.quantized
        alike = measuring.pairs_in_eager(*models, self.trials, tensors, not self.cpu, True)
        again = Accuracy.of(alike, self.basis, self.max_loss)
        return again if again and not again.is_over_limit else accuracy

    def _in_eager(
        self, stages: Stages, trials: Sequence[Trial], tensors: dict[str, list[Measured]]
    ) -> Iterator[Pair]:
        models = stages.floats, stages.quantized
        return measuring.pairs_in_eager(*models, trials, tensors, not self.cpu)

    def agreement_of(self, models: Models) -> list[Check]:
        """Whether these give, in eager, what the trials want."""
        comparer, checked = self._comparer(models), self._checked
        return comparer.checks(checked, comparer.run(checked), [trial.wanted for trial in checked])

    @property
    def _checked(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_checked]

    def _comparer(self, models: Models) -> OutputComparer:
        return OutputComparer(models, not self.cpu, self.tolerance, self.float_tolerance)

    def _run(self, files: Files) -> list[CallResult]:
        """Eager runs before and after it, and a large file shares the memory with neither."""
        calls = [trial.call for trial in self.trials]
        if is_large := files.program.stat().st_size > _LARGE_FILE:  # Freeing takes a moment.
            heap.collect()
        waits = [trial.patience for trial in self.trials if trial.patience]
        seconds = (
            _SECONDS_TO_START + sum(waits) * (_EMULATION if self.cpu else 1) if waits else None
        )
        if self.cpu:
            return arm.run(files.program, calls, self.cpu, weights=files.weights, timeout=seconds)
        results = self.host.run(files.program, calls, weights=files.weights, timeout=seconds)
        if is_large:
            self.host.release()
        return results

    def _with_failures(self, checks: list[Check], results: list[CallResult]) -> Verdict:
        failed = [
            Check(trial.label, _status_of(result), result.error)
            for trial, result in zip(self.trials, results, strict=False)
            if result.outputs is None
        ]
        lacking = next((check.detail for check in failed if check.status == "skipped"), "")
        return Verdict(checks + failed, why_not_measured=lacking)


def _status_of(result: CallResult) -> Literal["crash", "skipped", "error"]:
    return "crash" if result.crashed else "skipped" if result.is_unavailable else "error"
