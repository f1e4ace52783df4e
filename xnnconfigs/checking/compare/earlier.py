"""Checks a quantized file that was written earlier, when only the float model is at hand.

Its results may differ from the float model's by what quantizing loses, and by no more.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.layers import is_layer
from xnnconfigs.analysis.selections import Pick, is_draw, pick_of, selects
from xnnconfigs.checking import difference
from xnnconfigs.checking.accuracy.metrics import Powers
from xnnconfigs.checking.compare.outputs import output_labels
from xnnconfigs.checking.eager import Eager
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import Check

_LEAST_LIMIT, _FAR_OFF = 0.1, 0.45  # As shares of the root mean square.
_GROWTH = 4  # How much larger than on the measured calls an error may be.
_ENOUGH_ELEMENTS = 16
_LAYER_NOISE = 0.15  # More than four bits cause.
_NOISY_RUNS, _NOISE_MARGIN = 8, 2
_QUANTILES = 32


@dataclass(frozen=True)
class _Output:
    label: str
    is_quantized: bool  # A layer lies before it.
    is_selected: bool  # Rounding can make it jump.
    is_drawn: bool
    is_written: bool
    pick: Pick | None


@dataclass(frozen=True)
class EarlierFile:
    """The outputs that a file gave for the trials, whose shapes are known to be right."""

    methods: Mapping[str, Snapshot]
    trials: Sequence[Trial]
    got: Sequence[Sequence[Any]]
    shares_state: bool

    def checks(self) -> list[Check]:
        """Returns one check for each trial."""
        return [self._check(number, trial) for number, trial in enumerate(self.trials)]

    def _check(self, number: int, trial: Trial) -> Check:
        outputs, notes = self._outputs[trial.call.method], []
        for at in range(-len(trial.wanted), 0):
            output = outputs[at]
            if not torch.is_tensor(trial.wanted[at]):
                continue
            if output.is_drawn or (output.is_quantized and not self._is_typical(trial)):
                notes.append(f"{output.label} is not compared")
            elif problem := self._problem(number, at, output):
                return Check(trial.label, "mismatch", f"{output.label} {problem}")
            elif (
                output.is_selected
                and not output.pick
                and min(self._noise(number, at)[:2]) > _FAR_OFF
            ):
                notes.append(f"{output.label} is not compared, since rounding decides it")
        return Check(trial.label, "ok", "; ".join(["within what quantizing loses", *notes]))

    def _problem(self, number: int, at: int, output: _Output) -> str:
        trial = self.trials[number]
        got, wanted = self.got[number][at], trial.wanted[at]
        if not output.is_quantized and not output.pick:
            return difference.difference_of(got, wanted, difference.QUANTIZED).problem
        if output.pick:
            source = self._sources[number][output.pick.source]
            error = _error_of_pick(output.pick, source, got, wanted)
            return "picks other values than the float model" * (not error <= _FAR_OFF)
        if output.is_selected:
            pairs = zip(_distances(got, wanted), self._noise(number, at), strict=True)
            is_off = any(own > max(_LEAST_LIMIT, _NOISE_MARGIN * noise) for own, noise in pairs)
            return "selects other values than the float model" * is_off
        if trial.is_measured and not output.is_written:
            return ""  # The loss limit applies to it.
        usual, own = self._usual(trial.call.method, at), _powers(got, wanted)
        limit = _FAR_OFF
        if not trial.is_measured and usual.wanted:
            least = _LEAST_LIMIT if wanted.numel() >= _ENOUGH_ELEMENTS else _FAR_OFF
            limit = max(least, _GROWTH * usual.error)
        error = replace(own, wanted=max(own.wanted, usual.wanted)).error
        return f"is off by {error:.0%}" * (not error <= limit)

    def _usual(self, method: str, at: int) -> Powers:
        """Returns the mean powers of one output on the measured calls."""
        found = [
            _powers(got[at], trial.wanted[at])
            for trial, got in zip(self.trials, self.got, strict=True)
            if trial.is_measured and trial.call.method == method
        ]
        count = max(len(found), 1)
        return Powers(
            wanted=sum(each.wanted for each in found) / count,
            difference=sum(each.difference for each in found) / count,
        )

    def _is_typical(self, trial: Trial) -> bool:
        """Made-up inputs beyond the measured ones may leave the ranges of static int8."""
        return trial.is_measured or _peak(trial) <= 2 * self._usual_peak

    @cached_property
    def _usual_peak(self) -> float:
        return max((_peak(trial) for trial in self.trials if trial.is_measured), default=math.inf)

    @cached_property
    def _outputs(self) -> dict[str, list[_Output]]:
        return {name: _outputs_of(method) for name, method in self.methods.items()}

    @cached_property
    def _sources(self) -> list[dict[Node, Any]]:
        """For each trial, the tensors that indices are picked from."""
        watched = [
            each.pick.source for all_ in self._outputs.values() for each in all_ if each.pick
        ]
        eager, found = Eager(self.methods, self.shares_state, watched=watched), []
        for trial in self.trials:
            eager.call(trial.call)
            found.append(eager.seen)
        return found

    def _noise(self, number: int, at: int) -> list[float]:
        """Returns how far noise in the layers moves one output, by each of `_distances`."""
        wanted = self.trials[number].wanted[at]
        found = [_distances(run[number][at], wanted) for run in self._noisy_runs]
        return [max(each) for each in zip(*found, strict=True)]

    @cached_property
    def _noisy_runs(self) -> list[list[list[Any]]]:
        runs = (
            Eager(self.methods, self.shares_state, seed, layer_noise=_LAYER_NOISE)
            for seed in range(_NOISY_RUNS)
        )
        return [[run.call(trial.call) for trial in self.trials] for run in runs]


def _outputs_of(method: Snapshot) -> list[_Output]:
    quantized, drawn = method.reached_from(is_layer), method.reached_from(is_draw)
    selected = method.reached_from(lambda node: node in quantized and _jumps(node))
    results = zip(output_labels(method), method.as_the_runtime_returns.results, strict=True)
    found = []
    for at, (label, node) in enumerate(results):
        pick = pick_of(node) if isinstance(node, Node) else None
        pick = None if pick and pick.source in selected else pick
        is_written = at < len(method.written)
        found.append(
            _Output(label, node in quantized, node in selected, node in drawn, is_written, pick)
        )
    return found


def _jumps(node: Node) -> bool:
    from_floats = any(t.is_floating_point() for x in node.all_input_nodes for t in fx.tensors(x))
    is_whole = bool(fx.dtype(node)) and not fx.tensors(node)[0].is_floating_point()
    return selects(node) or (from_floats and is_whole)


def _peak(trial: Trial) -> float:
    floats = (x for x in trial.call.inputs if torch.is_tensor(x) and x.is_floating_point())
    return max((x.abs().max().item() for x in floats if x.numel()), default=0)


def _powers(got: torch.Tensor, wanted: torch.Tensor) -> Powers:
    """Returns the powers of one element, on average."""
    if wanted.is_complex():
        got, wanted = torch.view_as_real(got), torch.view_as_real(wanted)
    sums, count = Powers(), max(wanted.numel(), 1)
    sums.add(got.double(), wanted.double())
    return Powers(sums.got / count, sums.wanted / count, sums.difference / count)


def _distances(got: torch.Tensor, wanted: torch.Tensor) -> list[float]:
    """Returns the error element by element, that of the sorted values, and that of the count."""
    in_place = _powers(got, wanted).error if got.shape == wanted.shape else 1.0
    counts = got.numel(), wanted.numel()
    by_value = float(any(counts))
    if all(counts) and not wanted.is_complex():
        places = (torch.linspace(0, count - 1, _QUANTILES).long() for count in counts)
        quantiles = (x.flatten().double().sort().values[next(places)] for x in (got, wanted))
        by_value = _powers(*quantiles).error
    return [min(in_place, 1), min(by_value, 1), 1 - min(counts) / max(counts) if any(counts) else 0]


def _error_of_pick(
    pick: Pick, source: torch.Tensor, got: torch.Tensor, wanted: torch.Tensor
) -> float:
    """Returns how far the values at two sets of indices differ, beside the source's spread."""
    if got.shape != wanted.shape or source.numel() < 2 or not got.numel():
        return 0
    ours, theirs = pick.values_at(source, got), pick.values_at(source, wanted)
    if ours is None or theirs is None:
        return math.inf
    spread = difference.ordinary(source.double()).std().clamp(min=1e-30)
    return math.sqrt(_powers(ours, theirs).difference) / spread.item()
