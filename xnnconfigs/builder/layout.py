"""Where a value's data lies, and the nodes that move it when an op needs it elsewhere.

A view is a tensor and a pending permutation of its axes. Elementwise ops pass the permutation
on, and only an op that needs one layout pays for a transpose. That keeps data channels-last
between convolutions, while a lowering sees PyTorch's axes alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from xnnconfigs.builder.graph import Graph, Tensor
from xnnconfigs.core.dtypes import HALVES, MAX_RANK, SMALL_CONSTANT_BYTES, rank_refusal
from xnnconfigs.core.sizes import Ranges, Shape, Size, dynamic_count, is_dynamic, product

Compute = Callable[..., torch.Tensor]


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


@dataclass(frozen=True, eq=False)
class View:
    tensor: Tensor
    axes: tuple[int, ...]  # Axis i of the view is axis axes[i] of the tensor.

    @property
    def shape(self) -> Shape:
        """Ints, and sympy expressions for dynamic sizes."""
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        return inverse(self.axes)

    def is_laid_out(self, order: Sequence[int]) -> bool:
        """Whether the data already lies in this order. Axes of size 1 can be anywhere."""
        moved = [self.axes[dim] for dim in order if self.shape[dim] != 1]
        return moved == sorted(moved)

    def relabel(self, shape: Shape) -> None:
        """Writes the sizes as the program does, so that later nodes recognize them."""
        self.tensor.shape = tuple(shape[dim] for dim in self.order)


class Layout:
    """What the builder and the serializer share: one delegate's graph of tensors."""

    def __init__(self, ranges: Ranges) -> None:
        self.graph = Graph()
        self.ranges = ranges

    def node(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[Size],
        dtype: torch.dtype | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Adds a node with one result, whose dtype defaults to that of its first input."""
        first = inputs[0]
        assert first is not None
        if len(shape) > MAX_RANK:
            raise rank_refusal(len(shape))
        output = Tensor(tuple(shape), dtype or first.dtype)
        if kind in ("StaticTranspose", "StaticReshape"):
            output.declaration = first.declaration
        return self.graph.add(kind, inputs, output, **attributes)

    def folded(
        self,
        compute: Compute,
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
        return self.derived(compute, inputs, shape, dtype)

    def moved(
        self, move: Compute, inputs: Sequence[Tensor], shape: Sequence[Size]
    ) -> Tensor | None:
        """As `folded`, for an op that only rearranges elements. They stay on their 8-bit grid."""
        result = self.folded(move, inputs, shape)
        if result and all(tensor.steps is not None for tensor in inputs):
            result.steps = move(*(tensor.steps for tensor in inputs))
        return result

    def derived(
        self, compute: Compute, inputs: Sequence[Tensor], shape: Sequence[Size], dtype: torch.dtype
    ) -> Tensor:
        """A constant computed from others. A dry run knows only the small ones."""
        result = Tensor(tuple(shape), dtype, is_constant=True)
        if all(t.data is not None for t in inputs):
            result.data = compute(*(t.data for t in inputs))
        result.readable = all(t.readable for t in inputs)
        result.shared = any(t.shared for t in inputs)
        largest = max(inputs, key=lambda t: product(t.shape))
        result.external_file = largest.external_file
        if dtype == torch.float32:
            result.widened_from = largest.dtype if largest.dtype in HALVES else largest.widened_from
        return result

    def dense(self, x: View, order: Sequence[int] | None = None) -> Tensor:
        """A tensor that holds the view with its axes in this order. The default is PyTorch's."""
        if order is None:
            order = range(len(x.axes))
        moves = [x.axes[dim] for dim in order]
        shape = tuple(x.tensor.shape[axis] for axis in moves)
        if moves == sorted(moves):
            return x.tensor
        if folded := self.moved(lambda data: data.permute(moves), [x.tensor], shape):
            return folded
        if x.is_laid_out(order) and dynamic_count(shape) <= 1:
            return self.reshaped(x.tensor, shape)
        return self.transposed(x.tensor, moves)

    def is_at_hand(self, x: View, order: Sequence[int]) -> bool:
        """Whether `dense` would find the transpose that it needs in the graph."""
        moves = [x.axes[dim] for dim in order]
        attributes = {"num_dims": len(moves), "perm": moves}
        return self.graph.has("StaticTranspose", [x.tensor], x.tensor, **attributes)

    def transposed(self, tensor: Tensor, moves: Sequence[int]) -> Tensor:
        moves = list(moves)
        if moves == sorted(moves):
            return tensor
        shape = [tensor.shape[axis] for axis in moves]
        return self.node("StaticTranspose", [tensor], shape, num_dims=len(moves), perm=moves)

    def reshaped(self, tensor: Tensor, shape: Shape, force: bool = False) -> Tensor:
        """XNNPACK's own reshape, which can infer one size. A chain of them becomes one."""
        if folded := self.moved(lambda data: data.reshape(shape), [tensor], shape):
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
        return self.node("StaticReshape", [tensor], shape, num_dims=len(shape), new_shape=sizes)
