"""How far one quantized tensor is from the float model's, by the measure that fits its meaning."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.difference import fills_in, ordinary
from xnnconfigs.core.widened import rows_per_block

MOST_LOSS = {"logits": 0.5, "embedding": 0.1, "signal": 0.2, "choice": 0.6}
"""Between the worst good files and the best useless ones. docs/quantization.md has the figures."""
FAR_OFF = MOST_LOSS | {"logits": 2.0, "embedding": 0.2}
"""For a program's example, which is often noise."""
SURE = 0.8
"""The probability from which the float model counts as sure of its answer."""
_MOST_CHANGED = 0.1
_CLASSIFIERS = (Meaning.CLASSES, Meaning.PROBABILITIES, Meaning.LIKELY_CLASSES)
_DISTRIBUTIONS = (*_CLASSIFIERS, Meaning.LOGITS, Meaning.SCORES)
_WIDEST_LOGITS = 20  # Their deviation in a row. Wider ones are coordinates or the like.
_LEAST_CHOICES = 16
_LEAST_NEIGHBOURS, _MOST_NEIGHBOURS = 3, 1024
_TINY = 1e-200


@dataclass(frozen=True)
class Quality:
    """One tensor of the quantized model beside the float model's, over all samples."""

    meaning: str
    """A key of MOST_LOSS."""
    loss: float
    """KL divergence for logits, 1 - cosine for embeddings, the share of differing choices, or else
    the power of the noise over that of the signal."""
    max_loss: float
    tensor: str
    samples: int
    divergence: float | None = None
    agreement: float | None = None
    """For logits, the share of rows with the same top entry."""
    neighbours: float | None = None
    """For embeddings, the share of samples whose nearest other sample is the same."""
    objection: str = ""
    """Why it fails though its loss may be within the limit."""

    @property
    def excess(self) -> float:
        """Above 1, it fails."""
        return math.inf if self.objection or math.isnan(self.loss) else self.loss / self.max_loss

    def __str__(self) -> str:
        parts = []
        if self.divergence is not None:
            parts.append(f"KL {self.divergence:.3f}, top-1 agreement {self.agreement or 0:.1%}")
        if self.meaning == "embedding":
            parts.append(f"cosine {1 - self.loss:.4f}")
        if self.neighbours is not None:
            parts.append(f"nearest-neighbour agreement {self.neighbours:.1%}")
        if self.meaning == "choice":
            parts.append(f"agreement {1 - self.loss:.1%}")
        if self.meaning == "signal":
            parts.append(f"signal to noise {-10 * math.log10(max(self.loss, 1e-20)):.1f} dB")
        return ", ".join(parts)


@dataclass
class Powers:
    """Sums of squares."""

    got: float = 0.0
    wanted: float = 0.0
    difference: float = 0.0

    def add(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        fills = fills_in(wanted)
        is_met = fills & ((got - wanted).abs() <= wanted.abs() / 2)
        got, wanted = got.masked_fill(is_met | ~got.isfinite(), 0), wanted.masked_fill(fills, 0)
        self.got += got.square().sum().item()
        self.wanted += wanted.square().sum().item()
        self.difference += (got - wanted).square().sum().item()

    @property
    def error(self) -> float:
        return math.sqrt(self.difference / max(self.wanted, _TINY))

    @property
    def cosine(self) -> float:
        inner = (self.got + self.wanted - self.difference) / 2
        return inner / math.sqrt(max(self.got * self.wanted, _TINY))


@dataclass
class RunningQuality:
    """Over the samples seen so far. A decoder's logits are too many to hold in float64."""

    meaning: Meaning
    tensor: str
    powers: Powers = field(default_factory=Powers)
    samples: int = 0
    rows: int = 0
    losses: float = 0.0
    is_broken: bool = False
    agreeing: int = 0
    sure: int = 0
    changed: int = 0
    variances: float = 0.0
    embeddings: list[torch.Tensor] = field(default_factory=list)  # Each [2, features].

    def add(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        if wanted.is_complex():
            got, wanted = torch.view_as_real(got), torch.view_as_real(wanted)
        has_rows = self.meaning in (*_DISTRIBUTIONS, Meaning.EMBEDDING)
        has_batch = self.meaning in (*_CLASSIFIERS, Meaning.EMBEDDING) and wanted.dim() > 1
        count = len(wanted) if has_batch else 1
        self.samples += count
        length = wanted.shape[-1] if has_rows else 1
        if self.meaning is Meaning.EMBEDDING and len(self.embeddings) < _MOST_NEIGHBOURS:
            both = torch.stack([got, wanted]).float().reshape(2, count, -1, length)
            self.embeddings += both.mean(2).unbind(1)  # A text's tokens are pooled.
        blocks = (x.reshape(-1, length).split(rows_per_block(length)) for x in (got, wanted))
        for ours, theirs in zip(*blocks, strict=True):
            self._add_rows(ours, theirs)

    def _add_rows(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        self.rows += len(got)
        if self.meaning is Meaning.CHOICE:
            self.losses += (got != wanted).sum().item()
            return
        got, wanted = got.double(), wanted.double()
        self.is_broken |= bool((~got.isfinite() & ~fills_in(wanted)).any())
        self.powers.add(got, wanted)
        if self.meaning is Meaning.EMBEDDING:
            cosines = torch.cosine_similarity(ordinary(got), ordinary(wanted), -1, 1e-30)
            self.losses += (1 - cosines)[(got != wanted).any(-1)].sum().item()
        elif self.meaning is Meaning.PROBABILITIES:
            self._add_logits(got.clamp(min=1e-30).log(), wanted.clamp(min=1e-30).log())
        elif self.meaning in _DISTRIBUTIONS:
            self._add_logits(got, wanted)

    def _add_logits(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        shares = wanted.softmax(-1)
        gaps = (wanted.log_softmax(-1) - got.log_softmax(-1)).where(shares > 0, 0)
        self.losses += (shares * gaps).nan_to_num(0, math.inf).sum().item()
        agrees, is_sure = got.argmax(-1) == wanted.argmax(-1), shares.amax(-1) >= SURE
        self.agreeing += int(agrees.sum())
        self.sure += int(is_sure.sum())
        self.changed += int((is_sure & ~agrees).sum())
        self.variances += ordinary(wanted).var(-1).sum().item()

    def quality(self, max_loss: float | None, limits: dict[str, float]) -> Quality | None:
        """A `max_loss` stands in for all of our limits. None if there is too little to judge."""
        if not self.rows or (self.meaning is Meaning.CHOICE and self.rows < _LEAST_CHOICES):
            return None
        kind, mean = self._kind, self.losses / self.rows
        loss = self.powers.error**2 if kind == "signal" else mean
        is_distribution = self.meaning in _DISTRIBUTIONS
        return Quality(
            meaning=kind,
            loss=math.inf if self.is_broken else loss,
            max_loss=max_loss or limits[kind],
            tensor=self.tensor,
            samples=self.samples,
            divergence=mean if is_distribution else None,
            agreement=self.agreeing / self.rows if is_distribution else None,
            neighbours=self._neighbours(),
            objection="" if max_loss or kind != "logits" else self._objection(limits),
        )

    @property
    def _kind(self) -> str:
        is_wide = self.variances > _WIDEST_LOGITS**2 * self.rows
        if self.meaning is Meaning.SCORES or (self.meaning is Meaning.LIKELY_CLASSES and is_wide):
            return "signal"
        return "logits" if self.meaning in _DISTRIBUTIONS else self.meaning.name.lower()

    def _objection(self, limits: dict[str, float]) -> str:
        is_strict = limits is MOST_LOSS and self.meaning in _CLASSIFIERS
        if is_strict and self.changed > _MOST_CHANGED * self.sure:
            answers = f"{self.changed} of the {self.sure} answers"
            return f"it changes {answers} that the float model is sure of"
        # KL does not see the error of small numbers, which matters if they are no logits.
        if self.meaning is Meaning.LIKELY_CLASSES and self.powers.error**2 > limits["signal"]:
            return f"it is off by {self.powers.error:.0%}"
        return ""

    def _neighbours(self) -> float | None:
        if len(self.embeddings) < _LEAST_NEIGHBOURS:
            return None
        units = F.normalize(torch.stack(self.embeddings, 1), dim=-1)
        similarities = units @ units.mT
        similarities.diagonal(dim1=1, dim2=2).fill_(-math.inf)
        got, wanted = similarities.argmax(-1)
        return (got == wanted).float().mean().item()
