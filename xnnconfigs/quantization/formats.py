"""The forms in which a weight can be stored: their size, their kernel, and its cost."""

from dataclasses import dataclass

import torch

GROUP_STEP = 32
"""XNNPACK's groups hold a multiple of this many weights."""


@dataclass(frozen=True)
class Format:
    """How a weight is stored. Integers are symmetric, with a scale per channel or per group."""

    name: str
    bits: int
    group_size: int | None
    kernel: str
    """XNNPACK's name for the linear's kernel."""
    cost: float
    """Of that kernel on many rows, beside per-channel int4: the mean of x86-64's and Arm's."""

    @property
    def is_integer(self) -> bool:
        """Whether it stores integers with scales, and not floats."""
        return self.bits < 16

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        return (-8, 7) if self.bits == 4 else (-127, 127)

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype in which the kernel reads the scales."""
        return torch.bfloat16 if self.group_size else torch.float32

    def groups(self, columns: int) -> int:
        """How many scales a row has."""
        return columns // self.group_size if self.group_size else 1

    def fits(self, columns: int) -> bool:
        """Whether the kernel takes rows of that many weights."""
        if self.group_size:
            return columns % self.group_size == 0
        return self.bits != 4 or columns % 2 == 0

    def size(self, rows: int, columns: int) -> int:
        """In bytes."""
        scales = rows * self.groups(columns) * self.scale_dtype.itemsize if self.is_integer else 0
        return rows * columns * self.bits // 8 + scales


INT4 = Format("int4", 4, None, "qd8-f32-qc4w", 1.0)
INT4_G128 = Format("int4", 4, 128, "qd8-f32-qb4w", 1.25)
INT4_G32 = Format("int4", 4, GROUP_STEP, "qd8-f32-qb4w", 1.6)
INT8 = Format("int8", 8, None, "qd8-f32-qc8w", 1.1)
FLOAT16 = Format("float16", 16, None, "f32", 4.0)
