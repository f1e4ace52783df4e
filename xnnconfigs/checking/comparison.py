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
    """Between the outputs of one call."""

    error: float  # The largest, as a share of its output's largest value.
    problem: str = ""  # Empty if each output is within its tolerance.


def difference(got: Sequence[Any], wanted: Sequence[Any], tolerance: float | None) -> Difference:
    worst, problem = 0.0, ""
    for index, pair in enumerate(zip(returned(got, len(wanted)), wanted, strict=True)):
        if pair[1] is None or isinstance(pair[1], str):
            continue
        ours, theirs = map(torch.as_tensor, pair)
        if ours.shape != theirs.shape:
            shapes = f"shape {list(ours.shape)}, not {list(theirs.shape)}"
            return Difference(math.inf, f"output {index} has {shapes}")
        if theirs.is_complex():
            ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
        error = _error(ours.double(), theirs.double())
        allowed = TOLERANCES.get(theirs.dtype, TOLERANCES[torch.float32])
        allowed = allowed if tolerance is None else tolerance
        if error > (allowed if theirs.is_floating_point() else 0):
            problem = problem or f"output {index} is off by {error:.1e} of its largest value"
        worst = max(worst, error)
    return Difference(worst, problem)


def returned(outputs: Sequence[Any], count: int) -> Sequence[Any]:
    """The runtime gives the inputs that a call wrote to, and then its results."""
    return outputs[len(outputs) - count :]


def ordinary(x: torch.Tensor) -> torch.Tensor:
    """Fills such as finfo.min would drown the other values, so they count as 0."""
    return x.where(x.abs() < _ORDINARY, 0)


def _error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return 0.0
    scale = ordinary(wanted).abs().max().clamp(min=1e-6)
    errors = ((got - wanted).abs() / wanted.abs().maximum(scale))[differs]
    return errors.nan_to_num(math.inf, math.inf).max().item()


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
