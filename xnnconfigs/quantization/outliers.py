"""Chooses what to do about the outlier channels of one input, from an estimate of the error.

XNNPACK rounds a row with one scale. A few channels that are hundreds of times as large as the
rest leave the others no levels. Each remedy costs run time, so it must earn that by its gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from xnnconfigs.core.widened import plain
from xnnconfigs.quantization.calibration import Statistics
from xnnconfigs.quantization.plan import Kind, Remedy, Weight
from xnnconfigs.quantization.rounding import GROUP_SIZE

_EXPONENTS = (0.25, 0.5, 0.75)
_FLOAT_CHANNELS = (2, 4, 8, 16)
_CHANNELS_PER_FLOAT_CHANNEL = 16
_SAMPLED_ROWS = 64
_LEAST_ROWS = 8
# How many times smaller the error must become.
_FREE_GAIN, _MULTIPLY_GAIN, _FLOAT_GAIN, _DECISIVE_GAIN = 1.02, 1.5, 3.0, 8.0
_NEGLIGIBLE = 1e-3  # Of the output's power. Only a decisive gain is paid for below it.
_NEARLY_AS_GOOD = 1.15


class Smoothing(Enum):
    """What it costs to divide the input's channels."""

    FREE = auto()  # A constant before it takes the factors in.
    FREE_IN_POWERS_OF_TWO = auto()  # Scales or 16-bit numbers take them in, and must not round.
    A_MULTIPLY = auto()


@dataclass(frozen=True)
class _Candidate:
    remedy: Remedy
    error: float


class _Estimate:
    """The squared error that rounding puts into the outputs of the linears on one input.

    One token may be a thousand times as large as the others. Its error must be small, since a later
    layer cancels it, and so must theirs. So this is the geometric mean of two relative errors: that
    of all rows together, and the mean of each row's own.
    """

    def __init__(self, weights: Sequence[Weight], statistics: Statistics) -> None:
        self._rows, self._weights = statistics.rows.float(), weights
        self._samples = [
            plain(w.matrix[:: max(len(w.matrix) // _SAMPLED_ROWS, 1)]).float() for w in weights
        ]
        pairs = zip(weights, self._samples, strict=True)
        self._column_squares = sum(s.square().mean(0) * len(w.matrix) for w, s in pairs)
        self._signals = (self._rows.square() @ self._column_squares).clamp(min=1e-30)

    def of(self, remedy: Remedy) -> _Candidate:
        rows = self._rows * remedy.input_factors
        steps = (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 255
        errors = steps.square() * (self._column_squares * remedy.weight_factors.square()).sum()
        for weight, sample in zip(self._weights, self._samples, strict=True):
            width, levels = (GROUP_SIZE, 7.5) if weight.bits == 4 else (sample.shape[1], 127)
            peaks = (sample * remedy.weight_factors).abs().unflatten(1, (-1, width)).amax(-1)
            powers = rows.square().unflatten(1, (-1, width)).sum(-1)
            errors += powers @ (peaks / levels).square().mean(0) * len(weight.matrix)
        together, each = errors.sum() / self._signals.sum(), (errors / self._signals).mean()
        # Rounding to a step has a twelfth of its square as variance.
        return _Candidate(remedy, float((together * each).sqrt()) / 12)


def remedy_for(
    weights: Sequence[Weight], statistics: Statistics, smoothing: Smoothing
) -> Remedy | None:
    """For the weights that read one input. None if no remedy is worth its cost."""
    if statistics.count < _LEAST_ROWS:
        return None
    estimate, peaks = _Estimate(weights, statistics), statistics.rows.float().abs().amax(0)
    nothing = torch.empty(0, dtype=torch.long)
    unchanged = estimate.of(Remedy(torch.ones_like(peaks), nothing))
    is_negligible = unchanged.error < _NEGLIGIBLE

    def smoothed(float_channels: torch.Tensor) -> _Candidate:
        options = [torch.ones_like(peaks)]
        for sizes in (peaks, statistics.mean_squares.sqrt()):
            options += [_factors(sizes, exponent, smoothing) for exponent in _EXPONENTS]
        candidates = (estimate.of(Remedy(factors, float_channels)) for factors in options)
        return min(candidates, key=lambda candidate: candidate.error)

    def earns(new: _Candidate, old: _Candidate, gain: float) -> bool:
        return new.error * (_DECISIVE_GAIN if is_negligible else gain) < old.error

    best, candidate = unchanged, smoothed(nothing)
    is_free = smoothing is not Smoothing.A_MULTIPLY
    if earns(candidate, best, _MULTIPLY_GAIN) or (
        is_free and candidate.error * _FREE_GAIN < best.error
    ):
        best = candidate
    counts = [n for n in _FLOAT_CHANNELS if n * _CHANNELS_PER_FLOAT_CHANNEL <= len(peaks)]
    if counts and not any(weight.has(Kind.EMBEDDING) for weight in weights):
        ranked = peaks.argsort(descending=True, stable=True)
        most = smoothed(ranked[: counts[-1]])
        if earns(most, best, _FLOAT_GAIN) or most.error * _DECISIVE_GAIN < best.error:
            fewer = (smoothed(ranked[:count]) for count in counts)
            best = next(each for each in fewer if each.error <= most.error * _NEARLY_AS_GOOD)
    return None if best is unchanged else best.remedy


def _factors(sizes: torch.Tensor, exponent: float, smoothing: Smoothing) -> torch.Tensor:
    """No channel is made larger, since one that the samples left quiet may wake up."""
    usual = sizes[sizes > 0].median() if sizes.any() else 1
    factors = (sizes / usual).clamp(min=1) ** exponent
    in_powers = smoothing is Smoothing.FREE_IN_POWERS_OF_TWO
    return factors.log2().round().exp2() if in_powers else factors
