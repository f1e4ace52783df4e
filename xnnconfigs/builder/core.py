"""Values, constants and layout.

A Value is a tensor and a pending permutation of its axes. Elementwise ops pass the permutation
on, and only an op that needs one layout pays for a transpose. That keeps data channels-last
between convolutions, while a lowering sees PyTorch's axes alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch

from xnnconfigs.builder.graph import Graph, Tensor
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.sizes import Ranges, Shape, Size, dynamic_count, is_dynamic, product

if TYPE_CHECKING:
    from xnnconfigs.builder import Builder

FLOATS = (torch.float32, torch.float16)
MAX_RANK = 6
SMALL_CONSTANT_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a lowering. It supports + - * / and @, with other values and with numbers."""

    _builder: "Builder"
    _tensor: Tensor
    _axes: tuple[int, ...]  # Axis i of the value is axis _axes[i] of the tensor.

    @property
    def shape(self) -> Shape:
        """Ints, and sympy expressions for dynamic sizes."""
        return tuple(self._tensor.shape[axis] for axis in self._axes)

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self._tensor.is_constant

    @property
    def _order(self) -> tuple[int, ...]:
        """The value's axes from outermost to innermost in memory."""
        return inverse(self._axes)

    def __add__(self, other: "Operand") -> "Value":
        return self._builder.add(self, other)

    def __radd__(self, other: float) -> "Value":
        return self._builder.add(self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._builder.sub(self, other)

    def __rsub__(self, other: float) -> "Value":
        return self._builder.sub(other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self._builder.mul(self, other)

    def __rmul__(self, other: float) -> "Value":
        return self._builder.mul(self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._builder.div(self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self._builder.div(other, self)

    def __matmul__(self, other: "Value") -> "Value":
        return self._builder.matmul(self, other)

    def __neg__(self) -> "Value":
        return self._builder.neg(self)


Operand = Value | float


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_refusal(dtype: torch.dtype) -> Refusal:
    return Refusal(f"it works on {dtype_name(dtype)}, not on float32 or float16", Cause.DTYPE)


def rank_refusal(rank: int) -> Refusal:
    return Refusal(f"it needs a tensor of rank {rank}, and XNNPACK allows {MAX_RANK}", Cause.RANK)


class Core:
    op: Any = None
    """The ATen op being lowered."""

    def __init__(self, ranges: Ranges) -> None:
        self._graph, self._ranges = Graph(), ranges

    def require(
        self, condition: object, reason: str, cause: Cause = Cause.ARGUMENT, advice: str = ""
    ) -> None:
        """Refuses the node unless the condition holds."""
        if not condition:
            raise Refusal(reason, cause, advice)

    def fixed(self, number: Any, what: str) -> Any:
        """Returns a number, and refuses the node if it is known only at run time."""
        if is_dynamic(number) or isinstance(number, Value):
            raise Refusal(f"its {what} is known only at run time", Cause.SYMBOLIC_ARGUMENT)
        return number

    def upper_bound(self, size: Size) -> int:
        """The most that a size can be; 2**31 - 1 if it has no bound."""
        return self._ranges.upper(size)

    def constant(self, data: torch.Tensor | float, dtype: torch.dtype = torch.float32) -> Value:
        """A constant stored in the .pte."""
        if not isinstance(data, torch.Tensor):
            data = torch.tensor(self.fixed(data, "operand"), dtype=torch.float64)
        return self._value(self._graph.constant(data.detach().to(dtype)))

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        """Reorders axes. It costs nothing until an op needs the data in that order."""
        return replace(x, _axes=tuple(x._axes[dim] for dim in dims))

    def transpose(self, x: Value, first: int, second: int) -> Value:
        """Swaps two axes."""
        dims = list(range(x.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(x, dims)

    def _value(self, tensor: Tensor, order: Sequence[int] | None = None) -> Value:
        """The value whose axes lie in `tensor` in this order."""
        axes = tuple(range(len(tensor.shape))) if order is None else inverse(order)
        return Value(cast("Builder", self), tensor, axes)

    def _floats(self, *values: Value) -> None:
        for value in values:
            if value.dtype not in FLOATS:
                raise dtype_refusal(value.dtype)
        if len({value.dtype for value in values}) > 1:
            raise Refusal("its operands mix float32 and float16", Cause.MIXED_DTYPES)

    def _add(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Tensor:
        first = inputs[0]
        assert first is not None
        if len(shape) > MAX_RANK:
            raise rank_refusal(len(shape))
        output = Tensor(tuple(shape), dtype or first.dtype)
        if kind in ("StaticTranspose", "StaticReshape"):
            output.declaration = first.declaration
        return self._graph.add(kind, inputs, output, **attributes)

    def _fold(
        self,
        compute: Callable[..., torch.Tensor],
        inputs: Sequence[Tensor],
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        """Computes an op on constants now, unless its result would swell the file."""
        dtype = dtype or inputs[0].dtype
        if not all(t.is_constant for t in inputs) or dynamic_count(shape):
            return None
        before = sum(product(t.shape) * t.dtype.itemsize for t in inputs)
        if product(shape) * dtype.itemsize > before + SMALL_CONSTANT_BYTES:
            return None
        return self._derived(compute, inputs, shape, dtype)

    def _derived(
        self,
        compute: Callable[..., torch.Tensor],
        inputs: Sequence[Tensor],
        shape: Sequence[Size],
        dtype: torch.dtype,
    ) -> Tensor:
        known = all(t.data is not None for t in inputs)
        return Tensor(
            tuple(shape),
            dtype,
            is_constant=True,
            data=compute(*(t.data for t in inputs)) if known else None,
            shared=any(t.shared for t in inputs),
            external_file=inputs[0].external_file,
        )

    def _is_laid_out(self, x: Value, order: Sequence[int]) -> bool:
        """Whether the data already lies in this order. Axes of size 1 can be anywhere."""
        moved = [x._axes[dim] for dim in order if x.shape[dim] != 1]
        return moved == sorted(moved)

    def _dense(self, x: Value, order: Sequence[int] | None = None) -> Tensor:
        """A tensor that holds the value with its axes in this order."""
        order = range(x.ndim) if order is None else order
        tensor, moves = x._tensor, [x._axes[dim] for dim in order]
        shape = tuple(tensor.shape[axis] for axis in moves)
        if moves == sorted(moves):
            return tensor
        if folded := self._fold(lambda data: data.permute(moves), [tensor], shape):
            return folded
        if self._is_laid_out(x, order) and dynamic_count(shape) <= 1:
            return self._reshaped(tensor, shape)
        return self._transposed(tensor, moves)

    def _transposed(self, tensor: Tensor, moves: list[int]) -> Tensor:
        if moves == sorted(moves):
            return tensor
        shape = [tensor.shape[axis] for axis in moves]
        return self._add("StaticTranspose", [tensor], shape, num_dims=len(moves), perm=moves)

    def _reshaped(self, tensor: Tensor, shape: Shape, force: bool = False) -> Tensor:
        """XNNPACK's own reshape, which can infer one size."""
        if folded := self._fold(lambda data: data.reshape(shape), [tensor], shape):
            return folded
        while not force and tensor.shape != shape:
            source = tensor.producer
            if not source or source.kind != "StaticReshape" or not source.inputs[0]:
                break
            force = source.inputs[0].shape == tensor.shape  # A forced reshape must stay one.
            tensor = source.inputs[0]
        if tensor.shape == shape and not force:
            return tensor
        sizes = [0 if is_dynamic(size) else size for size in shape]
        return self._add("StaticReshape", [tensor], shape, num_dims=len(shape), new_shape=sizes)
