"""Tells the fixed matrices of signal processing from learned weights, by their contents.

Their inputs span many orders of magnitude, and a logarithm usually follows. So 8 bits ruin them.
"""

import torch

from xnnconfigs.core.widened import plain

_SAMPLED_ROWS = 32
_LEAST_LENGTH = 32
_PEAK_BINS, _PEAK_SHARE = 4, 0.85  # In a random row of 32, four bins hold about 0.55.
_NEAR_ZERO = 1e-3


def kind_of(matrix: torch.Tensor) -> str | None:
    """Such as "a filter bank". None for a learned weight."""
    samples = [
        plain(side[:: max(len(side) // _SAMPLED_ROWS, 1)]).float() for side in (matrix, matrix.t())
    ]
    if all(map(_is_filter_bank, samples)):
        return "a filter bank"
    return "a Fourier or cosine basis" if any(map(_holds_sinusoids, samples)) else None


def _is_filter_bank(rows: torch.Tensor) -> bool:
    near_zero = rows <= _NEAR_ZERO * rows.max()
    return bool(rows.any() and rows.min() >= 0 and near_zero.float().mean() > 0.5)


def _holds_sinusoids(rows: torch.Tensor) -> bool:
    rows = rows - rows.mean(1, True)
    rows = rows[rows.any(1)]
    if rows.shape[1] < _LEAST_LENGTH or len(rows) < 2:
        return False
    powers = torch.fft.rfft(rows).abs().square()
    peaks = powers.topk(_PEAK_BINS + rows.shape[1] // 128)
    is_pure = (peaks.values.sum(1) / powers.sum(1)).median() > _PEAK_SHARE
    return bool(is_pure) and len(peaks.indices[:, 0].unique()) > len(rows) // 4
