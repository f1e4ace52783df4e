"""A tensor in a lowering, and its operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, TypeAlias

import torch

from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.layout import View, inverse

if TYPE_CHECKING:
    from xnnconfigs.builder import Builder

Index: TypeAlias = int | slice | EllipsisType | None


@dataclass(frozen=True, eq=False)
class Value(View):
    """A tensor in a lowering.

    It supports `+ - * / @` with values and numbers, `**` with a number, and indexing with ints,
    slices, None and `...`. Its fields are the host's, and no part of the public API.
    """

    builder: "Builder"

    __iter__ = None  # Python would iterate by indexing, and never stop on a dynamic axis.

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        return self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        """Whether it is stored in the .pte. `Builder.read` gives a small one's contents."""
        return self.tensor.is_constant

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.add(self, other)

    def __radd__(self, other: float) -> "Value":
        return self.builder.add(self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.sub(self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.sub(other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.mul(self, other)

    def __rmul__(self, other: float) -> "Value":
        return self.builder.mul(self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.div(self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.div(other, self)

    def __matmul__(self, other: "Value") -> "Value":
        return self.builder.matmul(self, other)

    def __neg__(self) -> "Value":
        return self.builder.neg(self)

    def __pow__(self, exponent: float) -> "Value":
        return self.builder.pow(self, exponent)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Value":
        entries = list(key) if isinstance(key, tuple) else [key]
        skipped = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        if skipped < 0 or sum(entry is ... for entry in entries) > 1:
            raise IndexError(f"{key} is no index for a value of shape {list(self.shape)}")
        result, dim = self, 0
        for entry in entries:
            if entry is ...:
                dim += skipped
            elif entry is None:
                result = self.builder.unsqueeze(result, dim)
                dim += 1
            elif isinstance(entry, slice):
                start, step = entry.start or 0, entry.step or 1
                result = self.builder.slice(result, dim, start, entry.stop, step)
                dim += 1
            else:
                result = self.builder.select(result, dim, entry)
        return result


Operand: TypeAlias = Value | float


def value_of(builder: "Builder", tensor: Tensor, order: Sequence[int] | None = None) -> Value:
    """The value whose axes lie in `tensor` in this order. The default is PyTorch's."""
    if order is None:
        order = range(len(tensor.shape))
    return Value(tensor, inverse(order), builder)
