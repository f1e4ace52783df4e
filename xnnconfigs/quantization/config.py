"""What the user asked of `quantize=`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core.errors import InputError, unknown

FORMATS = ("int4", "int4g32", "int8", "float16")
"""From the narrowest to the widest."""
EVERY_LAYER = "*"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Rule:
    pattern: str  # A module's path or class, or a glob of those.
    format: str | None  # None keeps the layer as it is.

    def matches(self, names: Collection[str]) -> bool:
        return self.pattern == EVERY_LAYER or any(fnmatchcase(n, self.pattern) for n in names)


@dataclass(frozen=True)
class QuantizationConfig:
    rules: tuple[Rule, ...] = ()  # The last that matches a layer wins.
    max_size: int | None = None
    max_loss: float | None = None

    @classmethod
    def of(
        cls,
        quantize: str | Mapping[str, str] | None,
        keep_float: Collection[str] = (),
        max_size: int | str | None = None,
        max_loss: float | None = None,
    ) -> "QuantizationConfig":
        if quantize is None:
            quantize = {} if max_size is None else FORMATS[0]
        formats = quantize if isinstance(quantize, Mapping) else {EVERY_LAYER: quantize}
        for pattern, name in formats.items():
            if not isinstance(pattern, str):
                raise InputError(f"quantize names layers by strings, not by {pattern!r}.")
            if name not in FORMATS:
                problem = unknown("quantization", str(name), FORMATS)
                raise InputError(f"{problem} There are {', '.join(FORMATS)}.")
        if keep_float and not formats:
            raise InputError(
                "keep_float names layers that quantize leaves out, so it needs quantize."
            )
        if max_loss is not None and not (isinstance(max_loss, int | float) and max_loss > 0):
            raise InputError(f"max_loss takes a number above 0, not {max_loss!r}.")
        rules = [Rule(*entry) for entry in formats.items()]
        rules += [Rule(pattern, None) for pattern in keep_float]
        return cls(
            tuple(rules), None if max_size is None else bytes_of(max_size, "max_size"), max_loss
        )

    def __bool__(self) -> bool:
        return bool(self.rules)

    @property
    def rounds_inputs(self) -> bool:
        return any(rule.format not in (None, "float16") for rule in self.rules)

    @property
    def has_four_bits(self) -> bool:
        return any(rule.format in ("int4", "int4g32") for rule in self.rules)

    def rule_for(self, node: Node) -> Rule | None:
        names = fx.module_names(node)
        return next((rule for rule in reversed(self.rules) if rule.matches(names)), None)

    def format_of(self, node: Node) -> str | None:
        rule = self.rule_for(node)
        return rule.format if rule else None

    def check_names(self, modules: Collection[str], layers: Collection[str]) -> None:
        """`layers` holds those modules that have, or contain, a weight that can be quantized."""
        for rule in self.rules:
            if not rule.matches(modules):
                raise InputError(unknown("layer", rule.pattern, modules))
            if rule.format and not rule.matches(layers):
                raise InputError(
                    f"{rule.pattern!r} names no linear, embedding or convolution with a constant "
                    "weight, so there is nothing to quantize in it."
                )


def bytes_of(size: int | str, option: str) -> int:
    parts = re.fullmatch(r"(\d+\.?\d*|\.\d+) *((?:[kmg]i?)?)b?", str(size).strip().lower())
    count = round(float(parts[1]) * _UNITS[parts[2]]) if parts else 0
    if count < 1:
        raise InputError(f"{option} takes bytes, or a size such as 92MB or 1.5GiB, not {size!r}.")
    return count
