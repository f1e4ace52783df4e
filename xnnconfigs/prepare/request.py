"""What the user asked of the rewrites."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.core.sizes import LARGEST, SizeBounds

QUANTIZATIONS = ("int8", "int4", "float16")


@dataclass(frozen=True)
class Request:
    size_bounds: SizeBounds = None
    quantize: str | None = None
    keep_float: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        given = self.size_bounds
        bounds = given.values() if isinstance(given, Mapping) else [given]
        if given is not None and not all(type(b) is int and 0 < b < LARGEST for b in bounds):
            raise InputError(
                "size_bounds takes a positive int, or one for each name, as in {'u0': 64}."
            )
        if self.quantize is not None and self.quantize not in QUANTIZATIONS:
            problem = unknown("quantization", str(self.quantize), QUANTIZATIONS)
            raise InputError(f"{problem} There are {', '.join(QUANTIZATIONS)}.")
        if self.keep_float and not self.quantize:
            raise InputError(
                "keep_float names layers that quantize leaves out, so it needs quantize."
            )

    def quantization_of(self, node: Node) -> str | None:
        names = fx.module_names(node)
        kept = any(fnmatchcase(name, pattern) for pattern in self.keep_float for name in names)
        return None if kept else self.quantize

    def check_layers(self, known: set[str]) -> None:
        for pattern in self.keep_float:
            if not any(fnmatchcase(name, pattern) for name in known):
                raise InputError(unknown("layer", pattern, known))
