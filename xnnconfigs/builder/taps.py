"""Cuts a wide depthwise filter into parts that XNNPACK has fast kernels for.

Beyond 25 taps it runs one tiny matmul for each channel. A part takes evenly spaced taps
around the middle, so that its dilation and padding line it up, and the input need not be copied.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

MOST_TAPS = 25
_SMALL_TAPS = 9
_SUM_COST = 8  # Of adding a part's result, in taps.
_MOST_PEELED = 13


@dataclass(frozen=True)
class FilterPart:
    rows: range
    columns: range

    @property
    def cost(self) -> int:
        """A kernel takes as long for fewer taps as for all of its own."""
        is_small = len(self.rows) * len(self.columns) <= _SMALL_TAPS
        return _SUM_COST + (_SMALL_TAPS if is_small else MOST_TAPS)


def _cuts(taps: range, most: int) -> Iterator[list[range]]:
    """Into every n-th tap, or into the two ends and the rest."""
    for step in {2, -(-len(taps) // most)} - {1} if len(taps) > 1 else ():
        yield [taps[first::step] for first in range(step)]
    if 2 < len(taps) <= _MOST_PEELED:
        yield [taps[1:-1], taps[:: len(taps) - 1]]


@cache
def cheapest_parts(rows: range, columns: range) -> tuple[FilterPart, ...]:
    if len(rows) * len(columns) <= MOST_TAPS:
        return (FilterPart(rows, columns),)
    plans = [
        *([FilterPart(some, columns) for some in cut] for cut in _cuts(rows, _beside(columns))),
        *([FilterPart(rows, some) for some in cut] for cut in _cuts(columns, _beside(rows))),
    ]
    finished = (
        tuple(small for part in plan for small in cheapest_parts(part.rows, part.columns))
        for plan in plans
    )
    return min(finished, key=lambda parts: sum(part.cost for part in parts))


def _beside(taps: range) -> int:
    """How many taps a kernel has room for along the other axis."""
    return max(MOST_TAPS // len(taps), 1)
