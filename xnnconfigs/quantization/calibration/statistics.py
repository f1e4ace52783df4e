"""What the samples show of one activation."""

import torch

_KEPT_ROWS, _KEPT_PEAKS = 96, 8


def finite_rows(x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).float()
    return rows[rows.square().sum(-1).isfinite()]


class Statistics:
    """Of the rows that go into some linears."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        self.rows = torch.empty(0, channels, dtype=torch.bfloat16)
        """A few of them: the same share of each call, and those with the largest peaks."""
        self._extremes = self._ordinary = self.rows
        self._square_sums = torch.zeros(channels, dtype=torch.float64)
        self._stride = 1

    def add(self, x: torch.Tensor) -> None:
        rows = finite_rows(x)
        picked = rows[-self.count % self._stride :: self._stride]
        self.count += len(rows)
        self._square_sums += rows.square().sum(0)
        self._ordinary = torch.cat([self._ordinary, picked.bfloat16()])
        while len(self._ordinary) > _KEPT_ROWS:
            self._ordinary, self._stride = self._ordinary[::2].clone(), 2 * self._stride
        self._extremes = _peakiest(torch.cat([self._extremes, _peakiest(rows).bfloat16()]))
        self.rows = torch.cat([self._ordinary, self._extremes])

    @property
    def mean_squares(self) -> torch.Tensor:
        return (self._square_sums / max(self.count, 1)).float()


def _peakiest(rows: torch.Tensor) -> torch.Tensor:
    return rows[rows.abs().amax(-1).topk(min(_KEPT_PEAKS, len(rows))).indices]
