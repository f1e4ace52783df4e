"""Judges each output of each call by itself, and by what is determined about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.selections import Pick, is_draw, pick_of
from xnnconfigs.checking import difference
from xnnconfigs.checking.difference import Difference, difference_of
from xnnconfigs.checking.eager import Eager, rounds_its_input
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import Check

_NOISY_RUNS = 3
_NOISE_MARGIN = 3
_STRAY_ELEMENTS = 2
_ALL_NOISE = 0.1
_DRAWN_CALLS, _DRAWN_RUNS, _DRAWN_MARGIN = 3, 12, 8


@dataclass(frozen=True)
class _ExpectedOutput:
    label: str
    tolerance: float | None
    is_drawn: bool
    has_data_sizes: bool
    pick: Pick | None


@dataclass
class _Finding:
    """About one output of one call."""

    output: _ExpectedOutput
    index: int  # From the end, since a reference may leave out the written inputs.
    got: Any
    difference: Difference
    note: str = ""
    noise: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class OutputComparer:
    methods: Mapping[str, Snapshot]
    """The model that the outputs stand for."""
    shares_state: bool = True
    tolerance: float | None = None
    """For all outputs. By default it goes by their dtype, and by whether they are quantized."""
    float_tolerance: float | None = None
    """The same, but it does not apply where activations are rounded."""

    def run(self, trials: Sequence[Trial]) -> list[list[Any]]:
        eager = Eager(self.methods, self.shares_state)
        return [eager.call(trial.call) for trial in trials]

    def checks(
        self, trials: Sequence[Trial], got: Sequence[Any], wanted: Sequence[Any]
    ) -> list[Check]:
        outputs = {name: self._outputs(method) for name, method in self.methods.items()}
        findings = [
            _findings(outputs[trial.call.method], ours, theirs)
            for trial, ours, theirs in zip(trials, got, wanted, strict=True)
        ]
        self._look_again(trials, findings)
        self._compare_draws(trials[:_DRAWN_CALLS], findings)
        return [_check(*pair) for pair in zip(trials, findings, strict=True)]

    def shape_checks(self, trials: Sequence[Trial], got: Sequence[Any]) -> list[Check]:
        """Only the number of outputs, their shapes, and where they are NaN."""
        outputs = {
            name: [replace(each, is_drawn=True) for each in self._outputs(method)]
            for name, method in self.methods.items()
        }
        return [
            _check(trial, _findings(outputs[trial.call.method], ours, trial.wanted))
            for trial, ours in zip(trials, got, strict=True)
        ]

    def _outputs(self, method: Snapshot) -> list[_ExpectedOutput]:
        rounded, drawn = method.reached_from(_rounds), method.reached_from(is_draw)
        found = []
        for label, node in zip(
            output_labels(method), method.as_the_runtime_returns.results, strict=True
        ):
            tolerance = self.tolerance
            if tolerance is None:
                tolerance = difference.QUANTIZED if node in rounded else self.float_tolerance
            is_node = isinstance(node, Node)
            pick = pick_of(node) if is_node else None
            if pick and pick.source in drawn:
                pick = None
            has_data_sizes = is_node and bool(fx.data_sizes(node))
            found.append(_ExpectedOutput(label, tolerance, node in drawn, has_data_sizes, pick))
        return found

    def _compare_draws(self, trials: Sequence[Trial], findings: list[list[_Finding]]) -> None:
        """What follows a random draw must lie near the results that eager draws."""
        drawn = [
            (at, finding)
            for at, each in enumerate(findings[: len(trials)])
            for finding in each
            if finding.output.is_drawn and not finding.output.has_data_sizes
            if not finding.difference.problem and torch.is_tensor(finding.got)
            if finding.got.is_floating_point() and finding.got.numel()
        ]
        runs = [self.run(trials) for _ in range(_DRAWN_RUNS if drawn else 0)]
        for at, finding in drawn:
            results = torch.stack([run[at][finding.index] for run in runs]).double()
            spread = results.amax(0) - results.amin(0)
            is_far = (finding.got - results.mean(0)).abs() > _DRAWN_MARGIN * spread
            # An element that eager never varied may still hang on a rare draw.
            if (is_far & (spread > 0)).float().mean() > 0.5:
                finding.difference = Difference(1, 1, "lies far from all that eager draws")

    def _look_again(self, trials: Sequence[Trial], findings: list[list[_Finding]]) -> None:
        """An index may be another of equal value, and noise may move eager's result as much."""
        doubtful = {
            at: open_ones
            for at, each in enumerate(findings)
            if (open_ones := [f for f in each if f.index and _is_open(f)])
        }
        if not doubtful:
            return
        trials = trials[: max(doubtful) + 1]
        picks = [f.output.pick for each in doubtful.values() for f in each if f.output.pick]
        eager = Eager(self.methods, self.shares_state, watched=[pick.source for pick in picks])
        exact = {}
        for at, trial in enumerate(trials):
            results = eager.call(trial.call)
            for finding in doubtful.get(at, ()):
                exact[at] = results
                if pick := finding.output.pick:
                    _judge_pick(finding, pick, eager.seen[pick.source], results[finding.index])
        for seed in range(_NOISY_RUNS if self.tolerance is None else 0):
            left = {
                at: [f for f in each if f.difference.problem and not f.output.is_drawn]
                for at, each in doubtful.items()
            }
            if not any(left.values()):
                break
            noisy = Eager(self.methods, self.shares_state, seed)
            try:
                for at, trial in enumerate(trials):
                    results = noisy.call(trial.call)
                    for finding in left.get(at, ()):
                        _excuse(finding, results[finding.index], exact[at][finding.index])
            except (RuntimeError, IndexError):  # The noise has broken an assertion.
                continue


def output_labels(method: Snapshot) -> list[str]:
    """Names each value that the runtime returns."""
    written = [f"written input {n}" for n in range(len(method.written))]
    return written + [f"output {n}" for n in range(len(method.returned))]


def _rounds(node: Node) -> bool:
    return fx.is_quantization(node) or rounds_its_input(node)


def _is_open(finding: _Finding) -> bool:
    return bool(finding.output.pick if finding.output.is_drawn else finding.difference.problem)


def _finding(output: _ExpectedOutput, index: int, got: Any, wanted: Any) -> _Finding:
    if not output.is_drawn:
        return _Finding(output, index, got, difference_of(got, wanted, output.tolerance))
    found = Difference()
    if torch.is_tensor(got) and torch.is_tensor(wanted) and got.dtype != wanted.dtype:
        found = difference_of(got, wanted, 0)
    elif not output.has_data_sizes:  # Then its shape, and where it is NaN, are determined.
        found = difference_of(torch.as_tensor(got).isnan(), torch.as_tensor(wanted).isnan(), 0)
    return _Finding(output, index, got, found, "is a random draw")


def _findings(
    outputs: list[_ExpectedOutput], got: Sequence[Any], wanted: Sequence[Any]
) -> list[_Finding]:
    if len(got) != len(outputs):
        miscount = Difference(1, 1, f"gives {len(got)} outputs, not {len(outputs)}")
        return [_Finding(_ExpectedOutput("the file", None, False, False, None), 0, None, miscount)]
    return [_finding(outputs[at], at, got[at], wanted[at]) for at in range(-len(wanted), 0)]


def _judge_pick(finding: _Finding, pick: Pick, source: torch.Tensor, wanted: torch.Tensor) -> None:
    """By the values at the indices."""
    got = finding.got
    if got.shape != wanted.shape or not source.numel() or not source.dim() or not got.numel():
        return
    ours, theirs = pick.values_at(source, got), pick.values_at(source, wanted)
    if ours is None:
        finding.difference = Difference(1, 1, "holds an index that is out of range")
    elif finding.output.is_drawn:
        if (ours <= 0).any():
            finding.difference = Difference(1, 1, "draws what has a probability of 0")
    elif pick.rows_of(source, got)[1].sort().values.diff().all():  # No index comes twice.
        is_exact = pick.source.op == "placeholder" or not source.is_floating_point()
        tolerance = 0 if is_exact else finding.output.tolerance
        by_value = difference_of(ours, theirs, tolerance)
        if not by_value.problem and not (is_exact and pick.orders_equals):
            finding.difference, finding.note = by_value, "picks other elements of equal value"


def _excuse(finding: _Finding, noisy: Any, exact: Any) -> None:
    """Noise must move this output as far, and in about as many elements."""
    found, tolerance = finding.difference, finding.output.tolerance
    if tolerance is None and torch.is_tensor(exact):
        tolerance = difference.TOLERANCES.get(exact.dtype)
    finding.noise.append(difference_of(noisy, exact, (tolerance or 0) / _NOISE_MARGIN))
    error, count = max(n.error for n in finding.noise), max(n.count for n in finding.noise)
    if (
        found.error <= _NOISE_MARGIN * error
        and found.count <= _NOISE_MARGIN * count + _STRAY_ELEMENTS
    ):
        is_all_noise = found.error > _ALL_NOISE
        finding.difference = Difference(0 if is_all_noise else found.error)
        finding.note = "differs by no more than its own rounding noise" if is_all_noise else ""


def _check(trial: Trial, findings: list[_Finding]) -> Check:
    for each in findings:
        if each.difference.problem:
            return Check(trial.label, "mismatch", f"{each.output.label} {each.difference.problem}")
    error = max((each.difference.error for each in findings), default=0)
    notes = [f"{each.output.label} {each.note}" for each in findings if each.note]
    return Check(trial.label, "ok", "; ".join([f"error {error:.1e}", *notes]))
