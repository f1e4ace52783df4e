"""The names, dtypes and size limits of a method's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.core.errors import InputError

KEY = "xnnconfigs.signatures"
"""The entry of a file's named data that holds the signatures, as JSON."""


@dataclass(frozen=True)
class Names:
    """The names of a method's inputs and outputs."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class SizeRange:
    """The limits of a dynamic axis."""

    min: int
    max: int | None  # None if no bound was known before the lowering.

    def __str__(self) -> str:
        return f"{self.min}..{self.max or ''}"


@dataclass(frozen=True)
class Argument:
    """One input or output. A value that is no tensor has its Python type's name, and no shape."""

    name: str
    dtype: str
    shape: list[int | SizeRange] | None

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> "Argument":
        shape = entries["shape"] and [
            size if isinstance(size, int) else SizeRange(**size) for size in entries["shape"]
        ]
        return cls(entries["name"], entries["dtype"], shape)

    def most(self, axis: int) -> int | None:
        """Returns the greatest size of an axis."""
        size = (self.shape or [])[axis]
        return size if isinstance(size, int) else size.max

    def check(self, given: object) -> None:
        """Raises an error that names the input and its limit, if the file cannot take this."""
        if self.shape is None:
            return
        if not isinstance(given, torch.Tensor):
            raise InputError(f"The file takes {self}, not a {type(given).__name__}.")
        dtype = dtype_name(given.dtype)
        if dtype != self.dtype or given.dim() != len(self.shape):
            raise InputError(f"The file takes {self}, not {dtype}{list(given.shape)}.")
        for axis, (size, allowed) in enumerate(zip(given.shape, self.shape, strict=True)):
            limits = SizeRange(allowed, allowed) if isinstance(allowed, int) else allowed
            if limits.max is not None and size > limits.max:
                limit = f"at most {limits.max}"
            elif size < limits.min:
                limit = f"at least {limits.min}"
            else:
                continue
            raise InputError(
                f"Axis {axis} of {self.name} has the size {size}, and the file takes {limit}."
            )

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name}: {self.dtype}{sizes}"


@dataclass(frozen=True)
class Signature:
    inputs: list[Argument]
    outputs: list[Argument]

    def __str__(self) -> str:
        return f"({_listed(self.inputs) if self.inputs else ''}) -> {_listed(self.outputs)}"


def to_dict(signatures: Mapping[str, Signature]) -> dict[str, Any]:
    return {method: asdict(signatures[method]) for method in sorted(signatures)}


def from_dict(methods: Mapping[str, Any]) -> dict[str, Signature]:
    return {
        method: Signature(
            *([*map(Argument.from_dict, each[side])] for side in ("inputs", "outputs"))
        )
        for method, each in methods.items()
    }


def _listed(arguments: Sequence[Argument], most: int = 6) -> str:
    shown = ", ".join(map(str, arguments[:most])) or "nothing"
    return shown + f", and {len(arguments) - most} more" * (len(arguments) > most)
