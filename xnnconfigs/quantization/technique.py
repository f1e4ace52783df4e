"""What a technique is shown: an activation, or a weight that is to be rounded."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol

import torch
import torch.nn.functional as F

from xnnconfigs.core.widened import plain, rows_per_block
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.basis import UNCHANGED, Transform
from xnnconfigs.quantization.calibration.statistics import Statistics
from xnnconfigs.quantization.formats import Format

_SAMPLED_ROWS, _STRONGEST_ROWS = 64, 16
_SHARES_OF_DIVISORS = (1.0, 0.75, 0.5, 0.25)
# What a transform may lose if all channels become equally strong: this share of the results'
# power, or this many times what is lost without the transform.
_TOLERABLE_ERROR, _TOLERABLE_GROWTH = 2e-3, 3.0
_MASSIVE = 30  # Times the peak of a typical row.


@dataclass(frozen=True)
class Reader:
    matrix: torch.Tensor
    format: Format


@dataclass(frozen=True)
class _Sample:
    """Evenly spaced rows of a weight, and the few that read an outlier channel most strongly."""

    rows: torch.Tensor
    counts: torch.Tensor  # How many of the weight's rows each stands for.
    format: Format

    @classmethod
    def of(cls, reader: Reader, input_peaks: torch.Tensor) -> "_Sample":
        matrix = reader.matrix
        ordinary = plain(matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)]).float()
        blocks = matrix.split(rows_per_block(matrix.shape[1]))
        strengths = torch.cat([(plain(block) * input_peaks).abs_().amax(1) for block in blocks])
        strongest = strengths.topk(min(_STRONGEST_ROWS, len(matrix) - len(ordinary))).indices
        extreme = F.embedding(strongest, matrix).float()
        counts = torch.ones(len(ordinary) + len(extreme))
        counts[: len(ordinary)] = (len(matrix) - len(extreme)) / len(ordinary)
        return cls(torch.cat([ordinary, extreme]), counts, reader.format)


@dataclass(eq=False)
class Activation:
    """A tensor that techniques observe, transform or narrow. It can be the key of a dict."""

    kind: Literal["input", "stream", "static", "half"]
    """The input of some linears; a residual stream with RMS norms, which takes a rotation at no
    cost and nothing else; or a tensor that could have a fixed 8-bit range, or be float16."""
    name: str
    """The path of a module that reads or makes it."""
    channels: int = 0
    transform: Transform = UNCHANGED
    """What the techniques before this one have chosen."""
    scaling_is_free: bool = False
    """Whether a constant or a layer before it can take its divisors in."""
    takes_float_channels: bool = True
    feeds_a_massive_row: bool = False
    """Whether its linears compute a token that is far larger than the others."""
    is_example: bool = False
    """Whether the program's example stands in for samples. It is often noise."""
    _readers: list[Reader] = field(default_factory=list)
    _statistics: Statistics | None = None

    @cached_property
    def rows(self) -> torch.Tensor:
        """About a hundred rows of an input, among them those with the largest peaks."""
        return self._seen.rows.float()

    @property
    def mean_squares(self) -> torch.Tensor:
        """The mean square of each channel of an input."""
        return self._seen.mean_squares

    @cached_property
    def column_squares(self) -> torch.Tensor:
        """For each channel of an input, the sum of the squares of the weights that read it."""
        return torch.stack([each.counts @ each.rows.square() for each in self._samples]).sum(0)

    @property
    def outputs(self) -> int:
        """The number of outputs that its linears have together."""
        return sum(len(reader.matrix) for reader in self._readers)

    @property
    def has_massive_rows(self) -> bool:
        """Whether one token of an input is far larger than the others.

        It becomes the sink of every later attention, so its error reaches all tokens.
        """
        peaks = self.rows.abs().amax(1)
        return bool(len(peaks) and peaks.max() > _MASSIVE * peaks.median())

    def error(self, transform: Transform) -> float:
        """Estimates the share of the linears' results that quantizing would turn into noise.

        One token may be a thousand times as large as the others. Its error must be small, since a
        later layer cancels it, and so must theirs. So this is the geometric mean of two relative
        errors: that of all rows beside a typical row's signal, and that of each beside its own.
        """
        return self._error_on(self.rows, transform)

    def tempered(self, transform: Transform) -> Transform:
        """Returns the transform with milder divisors, if it relies on channels staying quiet.

        The samples may leave channels near 0 that real inputs use. Divisors that are fitted to
        such samples would round away the weights which read those channels.
        """
        if transform.divisors is None:
            return transform
        noise = torch.randn(16, self.channels, generator=torch.Generator().manual_seed(0))
        noise = noise.index_fill(1, transform.float_channels, 0)
        undivided = replace(transform, divisors=None)
        limit = max(_TOLERABLE_ERROR, _TOLERABLE_GROWTH * self._error_on(noise, undivided))
        for share in _SHARES_OF_DIVISORS:
            milder = replace(transform, divisors=transform.divisors**share)
            if self._error_on(noise, milder) <= limit:
                return milder
        return undivided

    def _error_on(self, inputs: torch.Tensor, transform: Transform) -> float:
        rows = transform.of_rows(inputs)
        steps = (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 255
        errors = torch.zeros(len(rows))
        for sample in self._samples:
            weights, groups = transform.of_weight(sample.rows), sample.format.groups(self.channels)
            peaks = weights.abs().unflatten(1, (groups, -1)).amax(-1)
            powers = rows.square().unflatten(1, (groups, -1)).sum(-1)
            levels = 2 ** (sample.format.bits - 1) - 0.5
            errors += steps.square() * (sample.counts @ weights.square()).sum()
            errors += powers @ (sample.counts @ (peaks / levels).square())
        signals = (inputs.square() @ self.column_squares).clamp(min=1e-30)
        together, each = errors.mean() / signals.median(), (errors / signals).mean()
        return float((together * each).sqrt()) / 12  # The variance of rounding to a step of 1.

    @property
    def _seen(self) -> Statistics:
        if self._statistics is None:
            raise ValueError(f"an activation of the kind {self.kind!r} has no statistics")
        return self._statistics

    @cached_property
    def _samples(self) -> list[_Sample]:
        return [_Sample.of(reader, self.rows.abs().amax(0)) for reader in self._readers]


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows of a weight that are to be rounded. A convolution's filters are its rows."""

    name: str
    """The path of its module."""
    matrix: torch.Tensor
    """float32[outputs, inputs], with the transforms applied."""
    format: Format
    """It has `bits`, `group_size` (None is per channel), and the `limits` of its integers."""
    hessian: torch.Tensor | None = None
    """The sum of `x.T @ x` over the inputs that the quantized model gives it. None without samples.
    Blocks that read the same inputs get the same object."""
    samples: int = 0
    """The number of those inputs."""
    drift: torch.Tensor | None = None
    """The sum of `(y - x @ matrix.T).T @ x`, where y would bring the float model's results back."""
    mean_squares: torch.Tensor | None = None
    """Of each input, if known."""

    def scales(self) -> torch.Tensor:
        """Returns the scales, as [outputs, groups], with the least error for plain rounding."""
        return rounding.best_scales(self.matrix, self.format, self.mean_squares)


class Technique(Protocol):
    """What `@xnnconfigs.technique` decorates. A class needs only the methods that it uses.

    Each method returns None to leave the choice to the other techniques.
    """

    def observe(self, activation: Activation, x: torch.Tensor) -> None:
        """Sees one sample's values of an activation."""

    def transform(self, activation: Activation) -> Transform | None:
        """Chooses a change of basis for the input of some linears, or for a residual stream."""
        return None

    def round(self, block: Block) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns the integers and the scales for some rows of a weight."""
        return None

    def range(self, activation: Activation) -> tuple[float, float] | None:
        """Returns the least and the greatest value of a tensor, while `static_int8` is on."""
        return None

    def fits_half(self, activation: Activation) -> bool | None:
        """Says whether a tensor may be float16, while `half_math` is on."""
        return None


def implements(kind: type, method: str) -> bool:
    """Whether a technique has a method of its own, and not only the protocol's."""
    return getattr(kind, method, None) not in (None, getattr(Technique, method))
