"""Chooses what to do about the outlier channels of one input, from an estimate of the error.

XNNPACK rounds a row with one scale. A few channels that are hundreds of times as large as the
rest leave the others no levels. Each remedy costs run time, so it must earn that by its gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.nn.functional as F

from xnnconfigs.core.widened import plain, rows_per_block
from xnnconfigs.quantization.calibration import Statistics
from xnnconfigs.quantization.plan import Kind, Remedy, Weight
from xnnconfigs.quantization.rounding import GROUP_SIZE

_EXPONENTS = (0.25, 0.5, 0.75)
_FLOAT_CHANNELS = (2, 4, 8, 16)
_CHANNELS_PER_FLOAT_CHANNEL = 16
_SAMPLED_ROWS, _STRONGEST_ROWS = 64, 16
_LEAST_ROWS = 8
# How many times smaller the error must become.
_FREE_GAIN, _MULTIPLY_GAIN, _FLOAT_GAIN, _DECISIVE_GAIN = 1.02, 1.5, 3.0, 8.0
_NEGLIGIBLE = 1e-3  # Of the output's power. Only a decisive gain is paid for below it.
_NEARLY_AS_GOOD = 1.15
_MASSIVE = 30  # Times the peak of a typical row.


class Smoothing(Enum):
    """What it costs to divide the input's channels."""

    FREE = auto()  # A constant before it takes the factors in.
    FREE_IN_POWERS_OF_TWO = auto()  # Scales or 16-bit numbers take them in, and must not round.
    A_MULTIPLY = auto()


@dataclass(frozen=True)
class _Candidate:
    remedy: Remedy
    error: float


@dataclass(frozen=True)
class _Sample:
    """Evenly spaced rows of a weight, and the few that read an outlier channel most strongly."""

    rows: torch.Tensor
    counts: torch.Tensor  # How many of the weight's rows each stands for.
    bits: int | None

    @classmethod
    def of(cls, weight: Weight, input_peaks: torch.Tensor) -> "_Sample":
        matrix = weight.matrix
        ordinary = plain(matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)]).float()
        blocks = matrix.split(rows_per_block(matrix.shape[1]))
        strengths = torch.cat([(plain(block) * input_peaks).abs_().amax(1) for block in blocks])
        strongest = strengths.topk(min(_STRONGEST_ROWS, len(matrix) - len(ordinary))).indices
        extreme = F.embedding(strongest, matrix).float()
        counts = torch.ones(len(ordinary) + len(extreme))
        counts[: len(ordinary)] = (len(matrix) - len(extreme)) / len(ordinary)
        return cls(torch.cat([ordinary, extreme]), counts, weight.bits)


class _Estimate:
    """The squared error that rounding puts into the outputs of the linears on one input.

    One token may be a thousand times as large as the others. Its error must be small, since a later
    layer cancels it, and so must theirs. So this is the geometric mean of two relative errors: that
    of all rows beside a typical row's signal, and that of each row beside its own.
    """

    def __init__(self, weights: Sequence[Weight], statistics: Statistics) -> None:
        self._rows = statistics.rows.float()
        self._samples = [_Sample.of(weight, self._rows.abs().amax(0)) for weight in weights]
        self._column_squares = torch.stack([s.counts @ s.rows.square() for s in self._samples]).sum(
            0
        )
        self._signals = (self._rows.square() @ self._column_squares).clamp(min=1e-30)

    def of(self, remedy: Remedy) -> _Candidate:
        rows = self._rows * remedy.input_factors
        steps = (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 255
        errors = steps.square() * (self._column_squares * remedy.weight_factors.square()).sum()
        for sample in self._samples:
            width, levels = (GROUP_SIZE, 7.5) if sample.bits == 4 else (rows.shape[1], 127)
            peaks = (sample.rows * remedy.weight_factors).abs().unflatten(1, (-1, width)).amax(-1)
            powers = rows.square().unflatten(1, (-1, width)).sum(-1)
            errors += powers @ (sample.counts @ (peaks / levels).square())
        together, each = errors.mean() / self._signals.median(), (errors / self._signals).mean()
        # Rounding to a step has a twelfth of its square as variance.
        return _Candidate(remedy, float((together * each).sqrt()) / 12)


def remedy_for(
    weights: Sequence[Weight],
    statistics: Statistics,
    smoothing: Smoothing,
    makes_massive: bool = False,
) -> Remedy | None:
    """For the weights that read one input. None if no remedy is worth its cost.

    With `makes_massive`, a massive token is computed from their results.
    """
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
        # After a norm, that token has no large peak, but a few channels make up most of it.
        shares = F.normalize(statistics.rows.float(), dim=1).abs().amax(0)
        ranked = (shares if makes_massive else peaks).argsort(descending=True, stable=True)
        most = smoothed(ranked[: counts[-1]])
        if makes_massive or (has_massive_rows(statistics) and most.error < best.error):
            best = most
        elif earns(most, best, _FLOAT_GAIN) or most.error * _DECISIVE_GAIN < best.error:
            fewer = (smoothed(ranked[:count]) for count in counts)
            best = next(each for each in fewer if each.error <= most.error * _NEARLY_AS_GOOD)
    return None if best is unchanged else best.remedy


def has_massive_rows(statistics: Statistics) -> bool:
    """Such a token becomes the sink of every later attention, so its error reaches all others.

    The estimate cannot see that. Few layers have one, so they can afford the whole remedy.
    """
    peaks = statistics.rows.float().abs().amax(1)
    return bool(peaks.max() > _MASSIVE * peaks.median())


def _factors(sizes: torch.Tensor, exponent: float, smoothing: Smoothing) -> torch.Tensor:
    """No channel is made larger, since one that the samples left quiet may wake up."""
    usual = sizes[sizes > 0].median() if sizes.any() else 1
    factors = (sizes / usual).clamp(min=1) ** exponent
    in_powers = smoothing is Smoothing.FREE_IN_POWERS_OF_TWO
    return factors.log2().round().exp2() if in_powers else factors
