"""Winograd's F(2, 3) and F(4, 3), which make 2 or 4 rows from 4 or 6 products.

The points are 1, -1, then for the larger tile 2 and -2, then 0 and infinity.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from xnnconfigs import Value


@dataclass(frozen=True)
class Tile:
    rows: int
    finite_points: tuple[int, ...]
    interpolated: Callable[[Sequence[Value]], list[Value]]
    """The rows, from the products. Each holds the first product once, so that takes the bias."""

    @property
    def points(self) -> int:
        return self.rows + 2

    @property
    def input_matrix(self) -> Tensor:
        """For each point, the weights of a tile's input rows. The largest is 1."""
        return self._inverse / self._scales

    @property
    def filter_matrix(self) -> Tensor:
        """For each point, the weights of a filter's three rows."""
        return self._powers(3) * self._scales

    @property
    def output_matrix(self) -> Tensor:
        """For each row, the weights of the products."""
        return self._powers(self.rows).T

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.linalg.inv(self._powers(self.points)).T.round(decimals=12)

    @property
    def _scales(self) -> Tensor:
        return self._inverse.abs().amax(1, keepdim=True)

    def _powers(self, count: int) -> Tensor:
        """Each row evaluates a polynomial of `count` coefficients at one point."""
        finite = torch.tensor(self.finite_points, dtype=torch.float64)
        at_infinity = torch.eye(count, dtype=torch.float64)[-1:]
        return torch.cat([torch.vander(finite, count, increasing=True), at_infinity])


def _two_rows(products: Sequence[Value]) -> list[Value]:
    one, minus_one, zero, infinity = products
    return [one + minus_one + zero, one - minus_one + infinity]


def _four_rows(products: Sequence[Value]) -> list[Value]:
    one, minus_one, two, minus_two, zero, infinity = products
    even, odd = one + minus_one, one - minus_one
    far_even, far_odd = two + minus_two, two - minus_two
    return [
        even + far_even + zero,
        far_odd * 2 + odd,
        far_even * 4 + even,
        far_odd * 8 + odd + infinity,
    ]


SMALL, LARGE = Tile(2, (1, -1, 0), _two_rows), Tile(4, (1, -1, 2, -2, 0), _four_rows)
BY_POINTS = {tile.points: tile for tile in (SMALL, LARGE)}
