"""What to do about the outlier channels of one input.

XNNPACK rounds a row with one scale. A few channels that are hundreds of times as large as the
rest leave the others no levels. Each remedy costs run time, so it must earn that by its gain.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from xnnconfigs import Activation, Case, Technique, Transform, technique

_EXPONENTS = (0.25, 0.5, 0.75)
_FLOAT_CHANNELS = (2, 4, 8, 16)
_CHANNELS_PER_FLOAT_CHANNEL = 16
_LEAST_ROWS = 8
# How many times smaller the error must become.
_FREE_GAIN, _MULTIPLY_GAIN, _FLOAT_GAIN, _DECISIVE_GAIN = 1.02, 1.5, 3.0, 8.0
_NEGLIGIBLE = 1e-3  # Of the output's power. Only a decisive gain is paid for below it.
_NEARLY_AS_GOOD = 1.15


@dataclass(frozen=True)
class _Candidate:
    transform: Transform
    error: float


class OutlierChannels(Technique):
    """Keeps a few huge input channels of a linear from ruining the others.

    They are smoothed into the layer before, as in SmoothQuant, or get a small float matmul of their
    own, as in LLM.int8(). Without samples, they are found on the program's example.
    """

    def transform(self, activation: Activation) -> Transform | None:
        if activation.kind != "input":
            return None
        unchanged = _Candidate(activation.transform, activation.error(activation.transform))
        is_doubtful = activation.is_example or len(activation.rows) < 2 * _LEAST_ROWS
        is_negligible = unchanged.error < _NEGLIGIBLE
        if is_doubtful and is_negligible:
            return None

        def earns(new: _Candidate, old: _Candidate, gain: float) -> bool:
            return (
                new.error * (_DECISIVE_GAIN if is_negligible or is_doubtful else gain) < old.error
            )

        best, smooth = unchanged, _smoothed(activation, torch.empty(0, dtype=torch.long))
        is_free = activation.scaling_is_free and not is_doubtful
        if earns(smooth, best, _MULTIPLY_GAIN) or (
            is_free and smooth.error * _FREE_GAIN < best.error
        ):
            best = smooth
        counts = [
            n for n in _FLOAT_CHANNELS if n * _CHANNELS_PER_FLOAT_CHANNEL <= activation.channels
        ]
        if counts and activation.takes_float_channels:
            ranked = _ranked(activation)
            most = _smoothed(activation, ranked[: counts[-1]])
            # The estimate cannot see what a massive token does. Few layers have one.
            is_massive = activation.has_massive_rows and most.error < best.error
            if activation.feeds_a_massive_row or is_massive:
                best = most
            elif earns(most, best, _FLOAT_GAIN):
                fewer = (_smoothed(activation, ranked[:count]) for count in counts)
                best = next(each for each in fewer if each.error <= most.error * _NEARLY_AS_GOOD)
        return None if best is unchanged else best.transform


outlier_channels = technique(name="outlier_channels")(OutlierChannels)


def _ranked(activation: Activation) -> torch.Tensor:
    """After a norm, a massive token has no large peak, but a few channels make up most of it."""
    rows = activation.rows
    rows = F.normalize(rows, dim=1) if activation.feeds_a_massive_row else rows
    return rows.abs().amax(0).argsort(descending=True, stable=True)


def _smoothed(activation: Activation, float_channels: torch.Tensor) -> _Candidate:
    options: list[torch.Tensor | None] = [None]
    for sizes in (activation.rows.abs().amax(0), activation.mean_squares.sqrt()):
        options += [_divisors(sizes, exponent) for exponent in _EXPONENTS]
    transforms = (Transform(divisors, float_channels=float_channels) for divisors in options)
    best = activation.tempered(min(transforms, key=activation.error))
    return _Candidate(best, activation.error(best))


def _divisors(sizes: torch.Tensor, exponent: float) -> torch.Tensor:
    """No channel is made larger, since one that the samples left quiet may wake up."""
    usual = sizes[sizes > 0].median() if sizes.any() else 1
    return (sizes / usual).clamp(1, 1e12) ** exponent


# Cases.


@outlier_channels.cases
def _outlier_channels() -> Iterator[Case]:
    """Without it, the loud channels would leave the others no levels, and all would be lost."""
    layer, loud = torch.nn.Linear(64, 8), torch.ones(64).index_fill(0, torch.tensor([7, 40]), 4096)
    layer.weight.data /= loud
    x, *samples = torch.randn(5, 32, 64) * loud
    options = {"quantize": "int8", "calibration": samples, "disable": ["rotation"]}
    yield Case(layer, x, options=options, max_loss=3e-4)
