"""Runs an exported file as a phone loads it, and compares it with the eager model."""

from dataclasses import dataclass

import torch

from xnnconfigs.core.errors import LoweringError, warn
from xnnconfigs.hub.plan import Expectation
from xnnconfigs.runtime.host import Host

_FLOAT32_ERROR = 1e-3
_LEAST_COSINE = 0.9


@dataclass(frozen=True)
class Agreement:
    """The worst over all outputs of all calls."""

    calls: int
    error: float  # As a share of the largest output.
    cosine: float

    def __str__(self) -> str:
        figures = f"error {self.error:.1e} of the largest output, cosine {self.cosine:.4f}"
        return f"{self.calls} calls against eager: {figures}"


def checked(buffer: bytes, expectations: list[Expectation], is_exact: bool) -> Agreement:
    """A file that is not meant to be exact gets a warning if it is far off, and no error."""
    with Host() as host:
        results = host.run(buffer, [expectation.call for expectation in expectations])
    errors, cosines = [], []
    for expectation, result in zip(expectations, results, strict=False):
        method = expectation.call.method
        if result.outputs is None:
            raise LoweringError(f"the file's method {method!r} does not run: {result.error}")
        for got, wanted in zip(result.outputs, expectation.outputs, strict=True):
            if got.shape != wanted.shape or (got.isfinite() != wanted.isfinite()).any():
                raise LoweringError(f"the file's method {method!r} differs from eager PyTorch")
            got, wanted = (x[wanted.isfinite()].double() for x in (got, wanted))
            errors.append(((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-6)).item())
            cosines.append(
                torch.cosine_similarity(got, wanted, 0, 1e-30).item() if wanted.any() else 1
            )
    agreement = Agreement(len(expectations), max(errors), min(cosines))
    if is_exact and agreement.error > _FLOAT32_ERROR:
        raise LoweringError(f"the file differs from eager PyTorch. {agreement}")
    if agreement.cosine < _LEAST_COSINE:
        warn(f"The file is far from the float model ({agreement}). Try int8, or keep_float.")
    return agreement
