"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the later columns."""

import torch

from xnnconfigs.core.widened import plain
from xnnconfigs.quantization.rounding import GROUP_SIZE, LIMITS, Rounded, best_scales

_DAMPING = 0.03
_COLUMNS_AT_ONCE = 64
_MOST_ELEMENTS = 2**24


def rounded_with_feedback(
    matrix: torch.Tensor, hessian: torch.Tensor, factors: torch.Tensor | None
) -> Rounded:
    """`matrix * factors` in 4 bits. `hessian` is the sum of `x.T @ x` over the inputs.

    The scales are chosen first, so columns can go by importance and the format stays as it is.
    """
    mean_squares = hessian.diagonal().clone()
    order = mean_squares.argsort(descending=True, stable=True)
    feedback = _feedback(hessian[order][:, order])
    rows, columns = matrix.shape
    result, step = Rounded.empty(rows, columns, 4), max(_MOST_ELEMENTS // columns, 1)
    for start in range(0, rows, step):
        block = plain(matrix[start : start + step]).float().contiguous()
        if factors is not None:
            block = block * factors
        scales = torch.cat([best_scales(part, 4, mean_squares) for part in block.split(512)])
        integers = _integers(block.t()[order], scales.t()[order // GROUP_SIZE], feedback)
        result.fill(start, integers[order.argsort()].t(), scales)
    return result


def _feedback(hessian: torch.Tensor) -> torch.Tensor:
    """Entry [i, j] is how much of column i's error column j takes over."""
    diagonal = hessian.diagonal()
    # A share of each entry keeps huge channels well-conditioned, and does not drown small ones.
    diagonal += _DAMPING * (diagonal + diagonal.median()) + 1e-9 * diagonal.max() + 1e-30
    # With the axes reversed, Cholesky gives the inverse of the inverse's upper factor.
    factor = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    upper = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    return upper / upper.diagonal()[:, None]


def _integers(columns: torch.Tensor, scales: torch.Tensor, feedback: torch.Tensor) -> torch.Tensor:
    """Each row of the arguments is a column of the weight. `columns` is used up."""
    integers = torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        for at in range(start, end):
            nearest = torch.div(columns[at], scales[at], out=integers[at]).round_()
            error = columns[at].addcmul_(nearest.clamp_(*LIMITS[4]), scales[at], value=-1)
            columns[at + 1 : end].addr_(feedback[at, at + 1 : end], error, alpha=-1)
        columns[end:].addmm_(feedback[start:end, end:].t(), columns[start:end], alpha=-1)
    return integers
