"""How far results may be from eager's, and how far they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from xnnconfigs.core.dtypes import dtype_name

TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As a share of the largest output."""
WHOLE_MODEL = 1e-3
"""For a float32 model from the hub, whose attention and cache eager computes in another way."""
QUANTIZED = 5e-2
"""A last digit can move an 8-bit activation by a whole step."""
_ELEMENTWISE = {torch.float16: 1e-2, torch.bfloat16: 1e-1}
_LEAST_FILL = 1e9
_GAP_TO_A_FILL = 1e4
_LEAST_SCALE = 1e-34  # The kernels take denormal numbers for 0.
_SCALE_OF_ZEROS = 1e-6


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
    if torch.is_tensor(got) and torch.is_tensor(wanted) and got.dtype != wanted.dtype:
        return Difference(
            math.inf, 1, f"is {dtype_name(got.dtype)}, not {dtype_name(wanted.dtype)}"
        )
    if theirs.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
    errors = _errors(ours, theirs)
    if not errors.numel():
        return Difference()
    if tolerance is None:
        tolerance = TOLERANCES.get(theirs.dtype, TOLERANCES[torch.float32])
    error = errors.max().item()
    count = int((errors > tolerance).sum()) if theirs.is_floating_point() else len(errors)
    return Difference(error, count, f"is off by {error:.1e} of its largest value" if count else "")


def difference(got: Sequence[Any], wanted: Sequence[Any], tolerance: float | None) -> Difference:
    """The worst among the outputs of one call."""
    pairs = zip(returned(got, len(wanted)), wanted, strict=True)
    found = (difference_of(*pair, tolerance) for pair in pairs)
    return max(found, key=lambda each: (bool(each.problem), each.error), default=Difference())


def returned(outputs: Sequence[Any], count: int) -> Sequence[Any]:
    """The runtime gives the inputs that a call wrote to, and then its results."""
    return outputs[len(outputs) - count :]


def fills_in(x: torch.Tensor) -> torch.Tensor:
    """Marks the values that would drown all others: infinities, NaN, and masks such as -1e9.

    A huge value is no fill if the tensor's other values are about as large.
    """
    is_huge = ~(x.abs() < _LEAST_FILL)
    huge, rest = x[is_huge & x.isfinite()], x[~is_huge]
    if not huge.numel():
        return is_huge
    peak = rest.abs().max() if rest.numel() else 0
    stand_apart = (
        huge.abs().min() > _GAP_TO_A_FILL * peak if peak else rest.numel() and huge.max() < 0
    )
    return is_huge if stand_apart else ~x.isfinite()


def ordinary(x: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with 0 in place of its fills."""
    return x.masked_fill(fills_in(x), 0)


def _errors(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Of the elements that differ."""
    differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return torch.empty(0)
    got, wanted = got.double(), wanted.double()  # Only now, since it rounds large integers.
    peak = ordinary(wanted).abs().max()
    scale = peak.clamp(min=_LEAST_SCALE) if peak else peak + _SCALE_OF_ZEROS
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
