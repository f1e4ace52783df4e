"""Cuts a wide depthwise filter into parts that XNNPACK has fast kernels for.

Beyond 25 taps it runs one tiny matrix product for each channel. A part takes every n-th tap, so
that a wider dilation and a smaller padding line it up, and the input need not be copied.
"""

from dataclasses import dataclass
from itertools import product

MOST_TAPS = 25
_SMALL_TAPS = 9
_SUM_COST = 8  # Of adding a part's result, in taps.


@dataclass(frozen=True)
class Comb:
    """Every n-th tap along one axis."""

    first: int
    step: int
    count: int
    skipped_after: int


def _combs(size: int, step: int) -> list[Comb]:
    taps = (range(first, size, step) for first in range(step))
    return [Comb(each[0], step, len(each), size - 1 - each[-1]) for each in taps]


def _cost(parts: list[tuple[Comb, Comb]]) -> int:
    """A kernel takes as long for fewer taps as for all of its own."""
    sizes = (rows.count * columns.count for rows, columns in parts)
    return sum(_SUM_COST + (_SMALL_TAPS if size <= _SMALL_TAPS else MOST_TAPS) for size in sizes)


def cheapest_parts(height: int, width: int) -> list[tuple[Comb, Comb]]:
    """The rows and the columns of each part."""
    plans = []
    for down in range(1, height + 1):
        rows = -(-height // down)
        if rows <= MOST_TAPS:
            across = -(-width // (MOST_TAPS // rows))
            plans.append(list(product(_combs(height, down), _combs(width, across))))
    return min(plans, key=_cost)
