"""What the user asked of the rewrites."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.sizes import LARGEST, SizeBounds
from xnnconfigs.quantization.calibration.samples import Samples
from xnnconfigs.quantization.config import QuantizationConfig


@dataclass(frozen=True)
class RewriteSettings:
    size_bounds: SizeBounds = None
    quantization: QuantizationConfig = field(default_factory=QuantizationConfig)
    samples: Samples = field(default_factory=lambda: Samples.of(None))
    has_half_math: bool = False
    enabled: frozenset[str] = frozenset()  # The configs that the user has named in `enable`.

    @property
    def is_lossy(self) -> bool:
        """Whether the file trades accuracy for speed or size, and so must be measured."""
        return bool(self.quantization) or self.has_half_math

    def __post_init__(self) -> None:
        given = self.size_bounds
        bounds = given.values() if isinstance(given, Mapping) else [given]
        if given is not None and not all(type(b) is int and 0 < b < LARGEST for b in bounds):
            raise InputError(
                "size_bounds takes a positive int, or one for each name, as in {'u0': 64}."
            )
