"""Static 8-bit quantization of an activation."""

from dataclasses import dataclass

import torch

LOWEST, HIGHEST = -128, 127


@dataclass(frozen=True)
class QParams:
    """The 256 numbers `(value - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def between(cls, low: float, high: float) -> "QParams":
        """0 is always on it."""
        low, high = min(low, 0), max(high, 0)
        scale = torch.tensor((high - low) / (HIGHEST - LOWEST) or 1).item()
        return cls(scale, LOWEST - round(low / scale))

    @property
    def low(self) -> float:
        return (LOWEST - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (HIGHEST - self.zero_point) * self.scale

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        steps = (x * (1 / self.scale)).round_()
        return steps.clamp_(LOWEST - self.zero_point, HIGHEST - self.zero_point) * self.scale
