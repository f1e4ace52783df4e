"""Error feedback, after GPTQ (Frantar et al., 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xnnconfigs import Block, Case, Technique, technique
from xnnconfigs.core.matmul import linear

_COLUMNS_AT_ONCE, _PANEL = 64, 512
_LEAST_DAMPING, _MOST_DAMPING = 0.03, 0.4
_QUIETEST = 0.05
_DRIFT_SHARE = 0.7  # Making up for all of it would fit the samples' noise.


class ErrorFeedback(Technique):
    """Corrects each weight's rounding error with the remaining weights (GPTQ). It needs samples.

    A layer also makes up for the error of the layers before it. The file keeps its format, size
    and speed, and the export takes longer.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def round(self, block: Block) -> tuple[Tensor, Tensor] | None:
        if block.hessian is None:
            return None
        columns = block.matrix.shape[1]
        trust = block.samples / (block.samples + columns)
        if not self._last or self._last[0] is not block.hessian:
            self._last = None
            self._last = block.hessian, *_factored(block.hessian, trust)
        _, order, factor = self._last
        scales = block.scales()  # They come first, so the columns can go by importance.
        weights = block.matrix.t().contiguous().index_select(0, order)
        if block.drift is None:
            pulls = torch.zeros_like(weights)
        else:
            drift = block.drift.t().contiguous().index_select(0, order)
            pulls = _solved(factor, drift).mul_(_DRIFT_SHARE * trust)
        steps = scales.t()[order // (columns // scales.shape[1])]
        integers = _integers(weights, pulls, steps, factor, block.format.limits)
        return integers[order.argsort()].t().contiguous(), scales


gptq = technique(name="gptq")(ErrorFeedback)


def _factored(hessian: Tensor, trust: float) -> tuple[Tensor, Tensor]:
    """The columns by importance, and the upper triangular u with `u @ u.T` = the Hessian."""
    order = hessian.diagonal().argsort(stable=True)
    damped = hessian[order[:, None], order]
    diagonal, share = damped.diagonal(), _LEAST_DAMPING + _MOST_DAMPING * (1 - trust)
    # A share of each entry keeps huge channels well-conditioned, and does not drown small ones.
    # Channels that the samples leave near 0 must not take on the errors of all others.
    usual = diagonal.median().maximum(_QUIETEST * diagonal.quantile(0.95))
    diagonal += share * (diagonal + usual) + 1e-9 * diagonal.max() + 1e-30
    return order.flip(0), torch.linalg.cholesky(damped).flip(0, 1)


def _solved(factor: Tensor, sums: Tensor) -> Tensor:
    """Turns `sums` into the x with `factor @ x` = `sums`. By panels, most of that is matmuls."""
    for start in reversed(range(0, len(sums), _PANEL)):
        panel = slice(start, start + _PANEL)
        solution = torch.linalg.solve_triangular(factor[panel, panel], sums[panel], upper=True)
        sums[panel] = solution
        sums[:start] -= linear(factor[:start, panel], solution.t())
    return sums


def _integers(
    weights: Tensor, pulls: Tensor, steps: Tensor, factor: Tensor, limits: tuple[int, int]
) -> Tensor:
    """Each row of the arguments is a column of the weight.

    `weights` becomes the errors, and `pulls` gathers what earlier errors ask of each column.
    """
    integers = torch.empty_like(weights, dtype=torch.int8)
    for start in range(0, len(weights), _PANEL):
        panel, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
        parts = weights[panel], pulls[panel], steps[panel], factor[panel, panel]
        integers[panel] = _panel_integers(*parts, limits)
        pulls[later] += linear(factor[panel, later].t(), weights[panel].t())
    return integers


def _panel_integers(
    weights: Tensor, pulls: Tensor, steps: Tensor, factor: Tensor, limits: tuple[int, int]
) -> Tensor:
    integers = torch.empty_like(weights)
    for start in range(0, len(weights), _COLUMNS_AT_ONCE):
        span = slice(start, start + _COLUMNS_AT_ONCE)
        diagonal = factor.diagonal()[span, None]
        targets = torch.addmm(pulls[span], factor[:start, span].t(), weights[:start])
        targets = targets.div_(diagonal).add_(weights[span])
        feedback = (factor[span, span].t() / diagonal).contiguous()
        errors = weights[span]
        rows = zip(targets, feedback, errors, steps[span], integers[span], strict=True)
        for at, (target, shares, error, step, result) in enumerate(rows):
            target.addmv_(errors[:at].t(), shares[:at])
            torch.div(target, step, out=result).round_().clamp_(*limits)
            error.addcmul_(result, step, value=-1)
    return integers


# Cases.


@gptq.cases
def _gptq() -> Iterator[Case]:
    """The channels share four sources. Rounding to the nearest would lose 0.005."""
    mixing = torch.randn(4, 64)
    x, *samples = torch.randn(9, 64, 4) @ mixing + torch.randn(9, 64, 64) / 10
    options = {
        "quantize": "int4g32",
        "calibration": samples,
        "disable": ["outlier_channels", "rotation"],
    }
    yield Case(
        torch.nn.Linear(64, 32), x, nodes={"FullyConnected": 1}, options=options, max_loss=1e-3
    )
