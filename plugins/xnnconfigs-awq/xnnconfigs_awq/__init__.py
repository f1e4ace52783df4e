"""Activation-aware weight quantization, after AWQ (Lin et al., 2023)."""

from collections.abc import Iterator
from dataclasses import replace

import torch

import xnnconfigs
from xnnconfigs import Activation, Case, Config, Technique, Transform

_EXPONENTS = [step / 10 for step in range(1, 11)]


class Scaling(Technique):
    """Scales each input channel by a power of its mean size, and searches for the best power."""

    def __init__(self) -> None:
        self._sizes: dict[Activation, torch.Tensor] = {}

    def observe(self, activation: Activation, x: torch.Tensor) -> None:
        if activation.kind == "input" and not activation.is_example:
            sizes = x.reshape(-1, activation.channels).float().nan_to_num(0, 0, 0).abs().sum(0)
            self._sizes[activation] = self._sizes.get(activation, 0) + sizes

    def transform(self, activation: Activation) -> Transform | None:
        sizes = self._sizes.pop(activation, None)
        if sizes is None or not sizes.any():
            return None
        relative = (sizes / sizes.mean()).clamp(min=1e-4)
        options = [replace(activation.transform, divisors=relative**power) for power in _EXPONENTS]
        best = min(map(activation.tempered, options), key=activation.error)
        return best if activation.error(best) < activation.error(activation.transform) else None


scaling = xnnconfigs.technique(name="awq.scaling", default=False)(Scaling)


@scaling.cases
def _cases() -> Iterator[Case]:
    """Four channels carry nearly all of the signal. Without scaling, the loss is 0.004."""
    loud = torch.ones(128).index_fill(0, torch.arange(0, 128, 32), 30)
    x, *samples = torch.randn(5, 32, 128) * loud
    off = ["outlier_channels", "rotation", "gptq"]
    options = {"quantize": "int4g32", "calibration": samples, "disable": off}
    yield Case(torch.nn.Linear(128, 64), x, options=options, max_loss=2e-3)


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [scaling]
