"""What quantizing costs in accuracy, and how far those figures can be trusted."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from xnnconfigs.analysis.outputs import Measured
from xnnconfigs.checking.accuracy.metrics import FAR_OFF, MOST_LOSS, Powers, Quality, RunningQuality
from xnnconfigs.core.errors import printable

ENOUGH_SAMPLES = 32
SHOWN_LAYERS = 5


@dataclass(frozen=True)
class Basis:
    """What accuracy is measured on."""

    source: str  # Such as "your pictures".
    is_synthetic: bool = False
    has_calibrated: bool = False
    is_example: bool = False


EXAMPLE = Basis("the program's example", is_example=True)


@dataclass(frozen=True)
class Pair:
    """One tensor of one call, from the quantized model and from the float one."""

    method: str
    tensor: Measured
    got: torch.Tensor
    wanted: torch.Tensor


@dataclass(frozen=True)
class Accuracy:
    """A quantized file beside the float model."""

    cosine: float
    error: float
    """The root mean square of the difference, as a share of that of the float results."""
    outputs: list[Quality]
    """The one that is nearest to its limit comes first."""
    basis: Basis
    layers: dict[str, float] = field(default_factory=dict)
    """An estimate of the error that each layer causes alone, the greatest first."""
    advice: str = ""

    @classmethod
    def of(cls, pairs: Iterable[Pair], basis: Basis, max_loss: float | None) -> "Accuracy | None":
        """None if nothing could be compared."""
        tallies: dict[tuple[str, Measured], RunningQuality] = {}
        for pair in pairs:
            if pair.got.shape == pair.wanted.shape and pair.wanted.numel():
                label = pair.tensor.label + f" of {pair.method}" * (pair.method != "forward")
                new = RunningQuality(pair.tensor.meaning, label)
                tallies.setdefault((pair.method, pair.tensor), new).add(pair.got, pair.wanted)
        limits = FAR_OFF if basis.is_example else MOST_LOSS
        found = [q for tally in tallies.values() if (q := tally.quality(max_loss, limits))]
        if not found:
            return None
        powers = [tally.powers for tally in tallies.values()]
        total = Powers(
            sum(each.got for each in powers),
            sum(each.wanted for each in powers),
            sum(each.difference for each in powers),
        )
        return cls(total.cosine, total.error, sorted(found, key=lambda q: -q.excess), basis)

    @property
    def quality(self) -> Quality:
        return self.outputs[0]

    @property
    def max_loss(self) -> float:
        return self.quality.max_loss

    @property
    def is_over_limit(self) -> bool:
        return self.quality.excess > 1

    @property
    def caveats(self) -> list[str]:
        basis, samples = self.basis, self.quality.samples
        found = {
            f"too few to trust, since that takes {ENOUGH_SAMPLES} or more": samples
            < ENOUGH_SAMPLES,
            "synthetic, so they can miss a loss": basis.is_synthetic,
            "an example is often synthetic, so give samples": basis.is_example,
            "the same that calibrated, so the loss may be higher": basis.has_calibrated,
        }
        return [caveat for caveat, applies in found.items() if applies]

    @property
    def lines(self) -> list[str]:
        """The worst tensor, and the worst of each other kind."""
        worst: dict[str, Quality] = {}
        for quality in self.outputs:
            worst.setdefault(quality.meaning, quality)
        found = [self._figures(quality) for quality in worst.values()]
        whole = f"error {self.error:.1e} against the float model"
        if self.quality.meaning != "embedding":
            whole = f"cosine {self.cosine:.5f}, {whole}"
        found[0] += f", {whole}"
        return found + [f"these samples: {'; '.join(self.caveats)}"] * bool(self.caveats)

    def _figures(self, quality: Quality) -> str:
        count = f"{quality.samples} sample{'s' * (quality.samples != 1)}"
        which = f", {quality.tensor}" * (len(self.outputs) > 1 or "selected" in quality.tensor)
        return f"on {self.basis.source} ({count}){which}: {quality}"

    @property
    def problem(self) -> str:
        """Why a file that is over the limit is not written."""
        quality = self.quality
        limit = f"max_loss (--max-loss) allows {quality.max_loss:g}"
        reason = f"That is a loss of {quality.loss:.3g}, and {limit}."
        if quality.objection:
            reason = f"And {quality.objection}. With max_loss (--max-loss), the KL alone counts."
        shares = ", ".join(f"{name} ({share:.0%})" for name, share in self._shares().items())
        return printable(
            f"The quantized model is over the loss limit {self._figures(quality)}. {reason} "
            f"The largest shares come from {shares or 'no single layer'}. {self.advice}"
        ).strip()

    def _shares(self) -> dict[str, float]:
        total = sum(error**2 for error in self.layers.values()) or 1
        return {name: error**2 / total for name, error in list(self.layers.items())[:SHOWN_LAYERS]}

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so null stands for it."""
        entries = {
            "cosine": self.cosine,
            "error": self.error,
            "layers": self.layers,
            "quality": asdict(self.quality),
            "outputs": list(map(asdict, self.outputs)),
            "max_loss": self.max_loss,
            "advice": self.advice,
            "measured_on": self.basis.source,
            "samples": self.quality.samples,
            "caveats": self.caveats,
        }
        return json.loads(json.dumps(entries), parse_constant=lambda name: None)

    def __str__(self) -> str:
        first, *rest = self.lines
        shares = [f"{share:6.1%} of it from {name}" for name, share in self._shares().items()]
        return "\n".join([f"accuracy: {first}", *rest, *shares, self.advice]).strip()
