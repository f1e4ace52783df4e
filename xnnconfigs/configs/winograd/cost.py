"""What a convolution costs in Winograd's form, in multiply-adds of the plain one.

The constants are fitted to Arm's instruction counts, and to times on two AVX-512 cores.
"""

import math
from dataclasses import dataclass

from xnnconfigs.configs.winograd.tiles import Tile

# To transform one element of the input or the output along one axis.
_ARM_PER_ELEMENT, _X86_PER_ELEMENT = 36, 55
_X86_PER_UNCACHED_ELEMENT, _CACHED_ELEMENTS = 90, 2**20
_X86_PER_WEIGHT = 28  # To read it from memory.
_X86_PER_POINT = 6e5  # To start its nodes on all threads.
_NODES_PER_POINT = 400  # Their size, in numbers.
_LEAST_ARM_GAIN = 0.1


@dataclass(frozen=True)
class Cost:
    tile: Tile
    is_square: bool  # Otherwise the tile runs along the height alone.
    inputs: int
    outputs: int
    height: int  # Of the result.
    width: int

    @property
    def added_weights(self) -> int:
        taps = self.tile.points * (self.tile.points if self.is_square else 3)
        return (taps - 9) * self.inputs * self.outputs

    @property
    def added_numbers(self) -> int:
        """What the file grows by: also the transforms, and the further nodes."""
        transforms = self.tile.points * (6 * self.inputs + _NODES_PER_POINT)
        return self.added_weights + self._axes * transforms

    @property
    def gain(self) -> float:
        """The mean of what it saves, in which Arm counts twice as much as x86-64."""
        return (2 * self._arm_gain + self.x86_gain) / 3

    @property
    def pays(self) -> bool:
        """Whether it wins on Arm, and does not lose on x86-64."""
        return self._arm_gain > _LEAST_ARM_GAIN * self._plain and self.x86_gain >= 0

    @property
    def _arm_gain(self) -> float:
        return self._plain - self._products - _ARM_PER_ELEMENT * self._axes * self._elements

    @property
    def x86_gain(self) -> float:
        is_cached = self._elements * self._axes**2 <= _CACHED_ELEMENTS
        each = _X86_PER_ELEMENT if is_cached else _X86_PER_UNCACHED_ELEMENT
        transforms = self._axes * (each * self._elements + _X86_PER_POINT * self.tile.points)
        return self._plain - self._products - transforms - _X86_PER_WEIGHT * self.added_weights

    @property
    def _axes(self) -> int:
        return 2 if self.is_square else 1

    @property
    def _plain(self) -> int:
        return 9 * self.inputs * self.outputs * self.height * self.width

    @property
    def _products(self) -> int:
        rows, columns = (
            math.ceil(side / self.tile.rows) * self.tile.points
            for side in (self.height, self.width)
        )
        return self.inputs * self.outputs * rows * (columns if self.is_square else 3 * self.width)

    @property
    def _elements(self) -> int:
        sides = [self.height, self.width]
        if self.is_square:  # The padding up to whole tiles is transformed too.
            sides = [math.ceil(side / self.tile.rows) * self.tile.rows for side in sides]
        return (self.inputs + self.outputs) * math.prod(sides)
