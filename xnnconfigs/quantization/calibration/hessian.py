"""The second moments of a layer's inputs, by which its rounding errors are weighed."""

from functools import cached_property

import torch

from xnnconfigs.core.matmul import linear

_MOST_LENGTH = 8  # Times that of the median row. One massive token would drown all others.
_STRIPE = 512


class HessianSums:
    def __init__(self, columns: int) -> None:
        self.count = 0
        self._sum = torch.zeros(columns, columns)
        self._rows: list[torch.Tensor] = []
        self._errors: list[torch.Tensor] = []
        self._weights: list[torch.Tensor] = []

    def add(self, rough: torch.Tensor, exact: torch.Tensor | None = None) -> None:
        """The rows that the quantized model gives, and those that the float one does."""
        if not len(rough):
            return
        lengths = rough.norm(dim=1).nan_to_num(torch.inf, torch.inf)
        usual = lengths[lengths > 0].median().nan_to_num(1, 1)
        weights = (_MOST_LENGTH * usual / lengths).clamp(max=1)[:, None]
        rows = (rough * weights).nan_to_num_(0, 0, 0)
        self.count += len(rows)
        if exact is None:
            _add_square(self._sum, rows)
            return
        self._rows.append(rows)
        self._errors.append((exact - rough).mul_(weights).nan_to_num_(0, 0, 0))
        self._weights.append(weights)

    @cached_property
    def hessian(self) -> torch.Tensor:
        """The sum of `x.T @ x`. No rows can be added once it is read."""
        if self._rows:
            _add_square(self._sum, self._joined[0])
        total = self._sum
        del self._sum
        for stripe in _stripes(total):
            total[stripe, stripe.stop :] = total[stripe.stop :, stripe].t()
        return total

    def drift(
        self, matrix: torch.Tensor, outputs: slice, residual: torch.Tensor | None
    ) -> torch.Tensor | None:
        """As `Block.drift`. `residual` is the error that the layer's results are added to."""
        if not self._rows:
            return None
        if residual is None and len(matrix) >= matrix.shape[1]:
            return linear(matrix, self._cross)
        rows, missing = self._joined[0], linear(self._joined[1], matrix)
        if residual is not None:
            missing += (residual[:, outputs] * torch.cat(self._weights)).nan_to_num_(0, 0, 0)
        return linear(missing.t(), rows.t())

    @cached_property
    def _joined(self) -> tuple[torch.Tensor, torch.Tensor]:
        self._rows, self._errors = [torch.cat(self._rows)], [torch.cat(self._errors)]
        return self._rows[0], self._errors[0]

    @cached_property
    def _cross(self) -> torch.Tensor:
        return linear(self._joined[0].t(), self._joined[1].t())


def _add_square(total: torch.Tensor, rows: torch.Tensor) -> None:
    """To the blocks on and below the diagonal alone, which about halves the work."""
    columns = rows.t().contiguous()
    for stripe in _stripes(total):
        total[stripe.start :, stripe] += linear(columns[stripe.start :], columns[stripe])


def _stripes(square: torch.Tensor) -> list[slice]:
    return [slice(start, start + _STRIPE) for start in range(0, len(square), _STRIPE)]
