"""What a convolution costs in Winograd's form, in multiply-adds of the plain one.

The constants are fitted to Arm's instruction counts, and to times on two AVX-512 cores.
"""

import math
from dataclasses import dataclass

from xnnconfigs.configs.winograd.tiles import Tile

_ARM_PER_ELEMENT, _X86_PER_ELEMENT = 36, 55  # To transform one of the input or the output.
_X86_PER_UNCACHED_ELEMENT, _CACHED_ELEMENTS = 90, 2**20
_X86_PER_WEIGHT = 28  # To read it from memory.
_X86_PER_POINT = 6e5  # To start its nodes on all threads.
_NODES_PER_POINT = 400  # Their size, in numbers.
_LEAST_ARM_GAIN = 0.1


@dataclass(frozen=True)
class Cost:
    tile: Tile
    inputs: int
    outputs: int
    height: int  # Of the result.
    width: int

    @property
    def added_weights(self) -> int:
        return (self.tile.points - 3) * 3 * self.inputs * self.outputs

    @property
    def added_numbers(self) -> int:
        """What the file grows by: also the input's transforms, and the further nodes."""
        return self.added_weights + self.tile.points * (6 * self.inputs + _NODES_PER_POINT)

    @property
    def arm_gain(self) -> float:
        return self._plain - self._products - _ARM_PER_ELEMENT * self._elements

    @property
    def pays(self) -> bool:
        """Whether it wins on Arm, and does not lose on x86-64."""
        fixed = _X86_PER_WEIGHT * self.added_weights + _X86_PER_POINT * self.tile.points
        is_cached = self._elements <= _CACHED_ELEMENTS
        each = _X86_PER_ELEMENT if is_cached else _X86_PER_UNCACHED_ELEMENT
        on_x86 = self._products + each * self._elements + fixed
        return self.arm_gain > _LEAST_ARM_GAIN * self._plain and on_x86 <= self._plain

    @property
    def _plain(self) -> int:
        return 9 * self.inputs * self.outputs * self.height * self.width

    @property
    def _products(self) -> int:
        rows = math.ceil(self.height / self.tile.rows) * self.tile.points
        return 3 * self.inputs * self.outputs * rows * self.width

    @property
    def _elements(self) -> int:
        return (self.inputs + self.outputs) * self.height * self.width
