"""How far results may be from eager's, and how far they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As a share of the largest output."""
WHOLE_MODEL = 1e-3
"""For a float32 model from the hub, whose attention and cache eager computes in another way."""
QUANTIZED = 5e-2
"""A last digit can move an 8-bit activation by a whole step."""
_ELEMENTWISE = {torch.float16: 1e-2, torch.bfloat16: 1e-1}
_ORDINARY = 1e9


@dataclass(frozen=True)
class Difference:
    """Between two values of one output."""

    error: float = 0.0  # The largest, as a share of the output's largest value.
    count: int = 0  # Of the elements that are beyond the tolerance.
    problem: str = ""  # Empty if there is none.


def difference_of(got: Any, wanted: Any, tolerance: float | None) -> Difference:
    """By default the tolerance goes by the dtype. Integers have none."""
    if wanted is None or isinstance(wanted, str):
        return Difference()
    ours, theirs = torch.as_tensor(got), torch.as_tensor(wanted)
    if ours.shape != theirs.shape:
        return Difference(math.inf, 1, f"has shape {list(ours.shape)}, not {list(theirs.shape)}")
    if theirs.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
    errors = _errors(ours.double(), theirs.double())
    if not errors.numel():
        return Difference()
    if tolerance is None:
        tolerance = TOLERANCES.get(theirs.dtype, TOLERANCES[torch.float32])
    error = errors.max().item()
    count = int((errors > (tolerance if theirs.is_floating_point() else 0)).sum())
    return Difference(error, count, f"is off by {error:.1e} of its largest value" if count else "")


def difference(got: Sequence[Any], wanted: Sequence[Any], tolerance: float | None) -> Difference:
    """The worst among the outputs of one call."""
    pairs = zip(returned(got, len(wanted)), wanted, strict=True)
    found = (difference_of(*pair, tolerance) for pair in pairs)
    return max(found, key=lambda each: (bool(each.problem), each.error), default=Difference())


def returned(outputs: Sequence[Any], count: int) -> Sequence[Any]:
    """The runtime gives the inputs that a call wrote to, and then its results."""
    return outputs[len(outputs) - count :]


def ordinary(x: torch.Tensor) -> torch.Tensor:
    """Fills such as finfo.min would drown the other values, so they count as 0."""
    return x.where(x.abs() < _ORDINARY, 0)


def _errors(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Of the elements that differ."""
    differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return torch.empty(0)
    scale = ordinary(wanted).abs().max().clamp(min=1e-6)
    errors = ((got - wanted).abs() / wanted.abs().maximum(scale))[differs]
    return errors.nan_to_num(math.inf, math.inf)


def assert_each_close(got: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    """The test kit's stricter form: each element must be close, however small it is."""
    tolerance = _ELEMENTWISE.get(wanted.dtype, 1e-4) if wanted.is_floating_point() else 0
    torch.testing.assert_close(
        got,
        wanted,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"{what} differs from eager. {text}",
    )


def whole_model_tolerance(dtype: torch.dtype) -> float:
    return max(WHOLE_MODEL, TOLERANCES[dtype])
