"""The inputs that `calibration=` gives, by method and in the order of their calls."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from xnnconfigs.analysis import inputs
from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.core.split import Split

Calibration: TypeAlias = Iterable[Any] | Mapping[str, Iterable[Any]] | None
Calls: TypeAlias = list[list[Any]]
_ANY_METHOD = ""


class _Misfit(InputError):
    """A sample is not for this method."""


@dataclass(frozen=True)
class Sample:
    """One call of a method."""

    number: int  # Among that method's samples, from 1.
    inputs: list[Any]


@dataclass(frozen=True)
class Samples:
    by_method: Mapping[str, list[Any]]
    holds_out: bool = True
    """False if the caller has samples of its own for the check."""

    @classmethod
    def of(cls, given: "Calibration | Samples") -> "Samples":
        """It reads a generator or a DataLoader once."""
        if isinstance(given, Samples):
            return given
        if given is None:
            return cls({})
        by_method = given if isinstance(given, Mapping) else {_ANY_METHOD: given}
        for calls in by_method.values():
            if isinstance(calls, str | torch.Tensor) or not isinstance(calls, Iterable):
                raise InputError(
                    "calibration takes a list with a tuple of inputs for each call, or a dict of "
                    f"such lists by method, not a {type(calls).__name__}."
                )
        listed = {method: list(calls) for method, calls in by_method.items()}
        if not any(listed.values()):
            raise InputError("calibration holds no samples.")
        return cls(listed)

    def __bool__(self) -> bool:
        return bool(self.by_method)

    def check_methods(self, methods: Collection[str]) -> None:
        if _ANY_METHOD in self.by_method and len(methods) > 1:
            raise InputError("With several methods, calibration takes a dict of samples by method.")
        for method in self.by_method.keys() - {_ANY_METHOD, *methods}:
            raise InputError(f"calibration: {unknown('method', method, methods)}")

    def split_for(
        self, program: ExportedProgram, method: str | None, is_stateful: bool
    ) -> Split[Sample]:
        calls = [Sample(*each) for each in enumerate(self._calls_for(program, method), 1)]
        return Split.of(calls, is_stateful) if self.holds_out else Split(calls)

    def _calls_for(self, program: ExportedProgram, method: str | None) -> Calls:
        """ExecuTorch does not tell a partitioner the method. It then gets all calls that fit."""
        if _ANY_METHOD in self.by_method:
            return _fitted(program, self.by_method[_ANY_METHOD])
        if method is not None:
            return _fitted(program, self.by_method.get(method, []))
        found: Calls = []
        for calls in self.by_method.values():
            try:
                found += _fitted(program, calls)
            except _Misfit:
                continue
        return found


def _fitted(program: ExportedProgram, calls: list[Any]) -> Calls:
    found = []
    for number, call in enumerate(calls, 1):
        try:
            found.append(inputs.checked(program, call))
        except InputError as error:
            raise _Misfit(f"calibration sample {number}: {error}") from error
        if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in found[-1]):
            raise InputError(f"calibration sample {number} holds NaN, so leave that one out.")
    return found
