"""What quantizing costs in accuracy, by a measure that fits each output, and in which layers."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

import torch

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.comparison import ordinary, returned
from xnnconfigs.core.text import printable
from xnnconfigs.core.widened import rows_per_block
from xnnconfigs.quantization import sensitivity
from xnnconfigs.quantization.plan import Plan, Weight

MOST_LOSS = {Meaning.LOGITS: 0.5, Meaning.EMBEDDING: 0.1, Meaning.SIGNAL: 0.2, Meaning.CHOICE: 0.6}
"""Between the worst good files and the best ruined ones. docs/quantization.md has the figures."""
_LEAST_CHOICES = 16
_SHOWN = 5
_TINY = 1e-60
_MOST_OF_IT = 0.7


@dataclass(frozen=True)
class Quality:
    """One output of the file beside the float model's, over all calls."""

    meaning: Meaning
    loss: float
    """KL divergence for logits, 1 - cosine for embeddings, the share of differing choices, or else
    the power of the noise over that of the signal."""
    agreement: float | None = None
    """For logits, the share of rows with the same top entry."""

    def __str__(self) -> str:
        if self.meaning is Meaning.LOGITS:
            return f"KL {self.loss:.3f}, top-1 agreement {self.agreement or 0:.1%}"
        if self.meaning is Meaning.EMBEDDING:
            return f"cosine {1 - self.loss:.4f}"
        if self.meaning is Meaning.CHOICE:
            return f"agreement {1 - self.loss:.1%}"
        return f"signal to noise {-10 * math.log10(max(self.loss, 1e-20)):.1f} dB"


@dataclass
class _Sums:
    """Over the rows seen so far. A decoder's logits are too many to hold in float64."""

    rows: int = 0
    losses: float = 0.0
    agreeing: int = 0
    got_squares: float = 0.0
    wanted_squares: float = 0.0
    error_squares: float = 0.0

    def add(self, meaning: Meaning, got: torch.Tensor, wanted: torch.Tensor) -> None:
        """Both are [rows, width]."""
        self.rows += len(got)
        if meaning is Meaning.CHOICE:
            self.losses += (got != wanted).sum().item()
            return
        got, wanted = got.double(), wanted.double()
        if (got.isnan() & ~wanted.isnan()).any():
            self.losses = math.inf
        if meaning is Meaning.LOGITS:
            shares = wanted.softmax(-1)
            gaps = (wanted.log_softmax(-1) - got.log_softmax(-1)).where(shares > 0, 0)
            self.losses += (shares * gaps).sum().nan_to_num(math.inf).item()
            self.agreeing += int((got.argmax(-1) == wanted.argmax(-1)).sum())
        elif meaning is Meaning.EMBEDDING:
            cosines = torch.cosine_similarity(ordinary(got), ordinary(wanted), -1, 1e-30)
            self.losses += (1 - cosines)[(got != wanted).any(-1)].sum().item()
        got, wanted = ordinary(got), ordinary(wanted)
        self.got_squares += got.square().sum().item()
        self.wanted_squares += wanted.square().sum().item()
        self.error_squares += (got - wanted).square().sum().item()

    @property
    def error(self) -> float:
        return math.sqrt(self.error_squares / max(self.wanted_squares, _TINY))

    @property
    def cosine(self) -> float:
        inner = (self.got_squares + self.wanted_squares - self.error_squares) / 2
        return inner / math.sqrt(max(self.got_squares * self.wanted_squares, _TINY))

    def quality(self, meaning: Meaning) -> Quality:
        loss = self.losses / self.rows + (self.error**2 if meaning is Meaning.SIGNAL else 0)
        agreement = self.agreeing / self.rows if meaning is Meaning.LOGITS else None
        return Quality(meaning, loss, agreement)


@dataclass(frozen=True)
class Comparison:
    """One call of the file and of the float model. A meaning of None is not measured."""

    method: str
    got: Sequence[Any]
    wanted: Sequence[Any]
    meanings: Sequence[Meaning | None]


@dataclass(frozen=True)
class Accuracy:
    """A quantized file beside the float model."""

    cosine: float
    error: float
    """The root mean square of the difference, as a share of that of the float results."""
    layers: dict[str, float] = field(default_factory=dict)
    """An estimate of the error that each layer causes alone, the greatest first."""
    quality: Quality | None = None
    """Of the output that is nearest to its limit."""
    max_loss: float = math.inf
    advice: str = ""

    @classmethod
    def of(cls, comparisons: Iterable[Comparison], max_loss: float | None) -> "Accuracy":
        sums: dict[tuple[str, int, Meaning], _Sums] = defaultdict(_Sums)
        for each in comparisons:
            results = returned(each.got, len(each.wanted))
            outputs = zip(each.meanings, results, each.wanted, strict=True)
            for index, (meaning, got, wanted) in enumerate(outputs):
                if meaning and got.shape == wanted.shape and wanted.numel():
                    has_rows = meaning in (Meaning.LOGITS, Meaning.EMBEDDING)
                    width = wanted.shape[-1] if has_rows else 1
                    blocks = (
                        x.reshape(-1, width).split(rows_per_block(width)) for x in (got, wanted)
                    )
                    for pair in zip(*blocks, strict=True):
                        sums[each.method, index, meaning].add(meaning, *pair)
        qualities = [
            seen.quality(meaning)
            for (_, _, meaning), seen in sums.items()
            if meaning is not Meaning.CHOICE or seen.rows >= _LEAST_CHOICES
        ]
        total = _Sums(*map(sum, zip(*map(astuple, sums.values()), strict=True)))
        worst = max(
            qualities, key=lambda q: q.loss / (max_loss or MOST_LOSS[q.meaning]), default=None
        )
        return cls(
            cosine=total.cosine,
            error=total.error,
            quality=worst,
            max_loss=max_loss or (MOST_LOSS[worst.meaning] if worst else math.inf),
        )

    @property
    def is_ruined(self) -> bool:
        return self.quality is not None and self.quality.loss > self.max_loss

    def with_blame(self, plan: Plan, progress: Callable[[str], object]) -> "Accuracy":
        calls = {m: (m.calls or m.held_out or m.example)[:4] for m in plan.methods}
        losses = sensitivity.losses(plan, calls, progress)
        ranked = sorted(losses, key=lambda weight: -losses[weight])
        layers: dict[str, float] = defaultdict(float)
        for weight in ranked:
            layers[weight.name] = math.hypot(layers[weight.name], math.sqrt(losses[weight]))
        worst, left = [], _MOST_OF_IT * sum(losses.values())
        for weight in ranked[:_SHOWN]:
            if left > 0:
                worst.append(weight)
            left -= losses[weight]
        return replace(self, layers=dict(layers), advice=_advice(plan, worst))

    @property
    def verdict(self) -> str:
        """Why a ruined file is not written."""
        assert self.quality
        shares = ", ".join(f"{name} ({share:.0%})" for name, share in self._shares().items())
        return printable(
            f"Quantizing ruins the model: {self.quality} against the float model. That is a loss "
            f"of {self.quality.loss:.3g}, and max_loss (--max-loss) allows {self.max_loss:g}. "
            f"The largest shares come from {shares or 'no single layer'}. {self.advice}"
        )

    def _shares(self) -> dict[str, float]:
        total = sum(error**2 for error in self.layers.values()) or 1
        return {name: error**2 / total for name, error in list(self.layers.items())[:_SHOWN]}

    @property
    def figures(self) -> str:
        found = [str(self.quality)] if self.quality else []
        if not self.quality or self.quality.meaning is not Meaning.EMBEDDING:
            found.append(f"cosine {self.cosine:.5f}")
        return f"{', '.join(found)}, error {self.error:.1e} against the float model"

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so null stands for it."""
        return json.loads(json.dumps(asdict(self)), parse_constant=lambda name: None)

    def __str__(self) -> str:
        lines = [f"accuracy: {self.figures}"]
        lines += [f"{share:6.1%} of it from {name}" for name, share in self._shares().items()]
        return "\n".join([*lines, self.advice]).strip()


def _advice(plan: Plan, worst: list[Weight]) -> str:
    if not worst:
        return ""
    steps = []
    if not any(method.calls for method in plan.methods):
        steps.append("give samples with calibration= (--calibration)")
    elif not plan.treats_outliers:
        steps.append("leave outlier_channels on")
    if narrow := [weight.name for weight in worst if weight.bits == 4]:
        flags = " ".join(f"--quantize {name}=int8" for name in narrow)
        steps.append(f"give the worst layers 8 bits with quantize= ({flags})")
    flags = " ".join(f"--keep-float {weight.name}" for weight in worst)
    steps.append(f"name the worst layers in keep_float= ({flags})")
    return f"To mend it, {', or '.join(steps)}."
