"""Deciding, constants and permutations: what the rest of the builder stands on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.layout import Layout
from xnnconfigs.builder.value import Value, value_of
from xnnconfigs.core.dtypes import FLOATS, READABLE_ELEMENTS, dtype_name, dtype_refusal
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import Size, is_dynamic, product

if TYPE_CHECKING:
    from xnnconfigs.builder import Builder

T = TypeVar("T")


def check(condition: object, problem: str) -> None:
    """For a mistake in the lowering itself, which PyTorch would reject too. It is no refusal."""
    if not condition:
        raise ValueError(problem)


def axis_of(dim: int, rank: int) -> int:
    check(-rank <= dim < rank, f"there is no axis {dim} among {rank}")
    return dim % rank


class Core:
    op: Any = None
    """The ATen op being lowered."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ranges = layout.ranges

    def require(
        self, condition: object, reason: str, cause: Cause = Cause.ARGUMENT, advice: str = ""
    ) -> None:
        """Refuses the node unless the condition holds."""
        if not condition:
            raise Refusal(reason, cause, advice)

    def fixed(self, number: T, what: str) -> T:
        """Returns a number, and refuses the node if it is known only at run time."""
        if is_dynamic(number) or isinstance(number, Value):
            raise Refusal(f"its {what} is known only at run time", Cause.SYMBOLIC_ARGUMENT)
        return number

    def upper_bound(self, size: Size) -> int:
        """Returns the most that a size can be, or 2**31 - 1 if it has no bound."""
        return self._ranges.upper(size)

    def may_be_empty(self, size: Size) -> bool:
        """Says whether the data, or a dynamic axis that starts at 0, can make a size 0."""
        return self._ranges.may_be_empty(size)

    @contextmanager
    def assuming_positive(self, *sizes: Size) -> Iterator[None]:
        """Inside this block, the given sizes count as never 0, whatever their Dim says.

        That saves the spare row with which matmuls step around an empty tensor.
        """
        before = self._ranges.from_zero
        symbols = {s for size in sizes if is_dynamic(size) for s in size.free_symbols}
        self._ranges.from_zero = before - symbols
        try:
            yield
        finally:
            self._ranges.from_zero = before

    def read(self, x: Value | float) -> torch.Tensor | None:
        """Returns the contents of a number or of a constant of at most 64 elements, or None."""
        if not isinstance(x, Value):
            return None if is_dynamic(x) else torch.tensor(x)
        data = x.tensor.data
        if data is None or not x.tensor.readable or product(x.shape) > READABLE_ELEMENTS:
            return None
        return data.permute(x.axes).clone()

    def constant(self, data: torch.Tensor | float, dtype: torch.dtype = torch.float32) -> Value:
        """Returns a constant that is stored in the .pte."""
        if not isinstance(data, torch.Tensor):
            data = torch.tensor(self.fixed(data, "operand"), dtype=torch.float64)
        return self._value(self._layout.graph.constant(data.detach().to(dtype)))

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        """Reorders axes. It costs nothing until an op needs the data in that order."""
        order = [axis_of(dim, x.ndim) for dim in dims]
        check(sorted(order) == list(range(x.ndim)), f"{list(dims)} is no order of {x.ndim} axes")
        return replace(x, axes=tuple(x.axes[dim] for dim in order))

    def transpose(self, x: Value, first: int, second: int) -> Value:
        """Swaps two axes."""
        dims = list(range(x.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(x, dims)

    def contiguous(self, x: Value) -> Value:
        """Lays the data out in the order of the axes, where the next op would not by itself."""
        return self._value(self._dense(x))

    def _value(self, tensor: Tensor, order: Sequence[int] | None = None) -> Value:
        return value_of(cast("Builder", self), tensor, order)

    def _dense(self, x: Value, order: Sequence[int] | None = None) -> Tensor:
        return self._layout.dense(x, order)

    def _floats(self, *values: Value | None) -> None:
        """Refuses the node unless these have one floating-point dtype."""
        dtypes = list(dict.fromkeys(value.dtype for value in values if value))
        for dtype in dtypes:
            if dtype not in FLOATS:
                raise dtype_refusal(dtype)
        if len(dtypes) > 1:
            mix = " and ".join(sorted(map(dtype_name, dtypes), reverse=True))
            raise Refusal(f"its operands mix {mix}", Cause.MIXED_DTYPES)
