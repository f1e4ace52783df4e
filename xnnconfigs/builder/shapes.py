"""Ops that move data. XNNPACK's reshape infers one size, so more dynamic axes need detours."""

from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch
import torch.nn.functional as F

from xnnconfigs.builder.core import Core, axis_of, check
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.value import Value
from xnnconfigs.core.dtypes import MAX_RANK, rank_refusal
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import (
    LARGEST,
    Shape,
    Size,
    dynamic_count,
    is_dynamic,
    product,
    same,
    size_of,
)

_MAX_PIECES = 64
_MAX_CONCAT = 5


@dataclass(frozen=True)
class _AxisGroup:
    """Axes before and after a reshape that hold the same elements."""

    old: list[int]
    new: list[int]


Groups = list[_AxisGroup]


def _groups(old: Shape, new: Shape) -> Groups | None:
    """Pairs the runs of old and new axes that hold the same elements. Skips axes of size 1."""
    olds, news = ([d for d, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: Groups = []
    while olds and news:
        runs = ((i, j) for i in range(1, len(olds) + 1) for j in range(1, len(news) + 1))
        for i, j in runs:
            if same(product(old[d] for d in olds[:i]), product(new[d] for d in news[:j])):
                groups.append(_AxisGroup(olds[:i], news[:j]))
                olds, news = olds[i:], news[j:]
                break
        else:
            return None
    return None if olds or news else groups


def _around_units(shape: Shape, dims: Sequence[int]) -> list[int]:
    """An order of all axes, in which those of size 1 stay where they are."""
    rest = iter(dims)
    return [d if size == 1 else next(rest) for d, size in enumerate(shape)]


class Shapes(Core):
    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """As torch.reshape. With several dynamic axes, only fixed axes can split or merge."""
        self._floats(x)
        check(list(shape).count(-1) <= 1, "only one size can be inferred")
        if -1 in shape:
            known = product(size for size in shape if size != -1)
            rest = size_of(sympy.cancel(sympy.sympify(product(x.shape)) / known))
            shape = [rest if size == -1 else size for size in shape]
        shape = tuple(map(size_of, shape))
        if shape == x.shape:
            return x
        fits = self._ranges.could_equal(product(x.shape), product(shape))
        whole = all(is_dynamic(size) or (isinstance(size, int) and size >= 0) for size in shape)
        check(fits and whole, f"{list(x.shape)} cannot be reshaped to {list(shape)}")
        groups = _groups(x.shape, shape)
        if dynamic_count(shape) > 1:
            return self._reshape_dynamic(x, shape, groups)
        stored = [d for d in x.order if x.shape[d] != 1]
        if groups is not None:
            groups.sort(key=lambda group: stored.index(group.old[0]))
        if groups is None or stored != [d for group in groups for d in group.old]:
            return self._value(self._layout.reshaped(self._dense(x), shape))
        order = _around_units(shape, [d for group in groups for d in group.new])
        tensor = self._layout.reshaped(x.tensor, tuple(shape[d] for d in order))
        return self._value(tensor, order)

    def unsqueeze(self, x: Value, dim: int) -> Value:
        """Inserts an axis of size 1."""
        dim = axis_of(dim, x.ndim + 1)
        return self.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))

    def squeeze(self, x: Value, *dims: int) -> Value:
        """Drops these axes, which have size 1."""
        dropped = {axis_of(dim, x.ndim) for dim in dims}
        return self.reshape(x, [size for d, size in enumerate(x.shape) if d not in dropped])

    def select(self, x: Value, dim: int, index: int) -> Value:
        """As torch.select. Along a dynamic axis, the index counts from the front."""
        dim = axis_of(dim, x.ndim)
        size, index = x.shape[dim], self.fixed(index, "index")
        check(is_dynamic(size) or -size <= index < size, f"there is no index {index} among {size}")
        end = None if index == -1 else index + 1
        piece = self.slice(x, dim, index, end)
        return self.reshape(piece, x.shape[:dim] + x.shape[dim + 1 :])

    def slice(
        self, x: Value, dim: int, start: int = 0, end: Size | None = None, step: int = 1
    ) -> Value:
        """x[start:end:step] along one axis.

        A dynamic axis can be cut only from its front, and with a step of 1.
        """
        self._floats(x)
        dim = axis_of(dim, x.ndim)
        if self.fixed(step, "step") != 1:
            return self._every(self.slice(x, dim, start, end), dim, step)
        size = x.shape[dim]
        start = self.fixed(start, "start")
        if end is None or same(end, size) or self.fixed(end, "end") >= self.upper_bound(size):
            end = LARGEST
        if not is_dynamic(size):
            start, end, _ = slice(start, end).indices(size)
            self.require(start < end, "its result has no elements", Cause.EMPTY)
            return x if end - start == size else self._cut(x, dim, start, end - start, end - start)
        self.require(
            start >= 0 and end >= 0,
            "XNNPACK cannot count from the end of a dynamic axis",
            Cause.DYNAMIC_SHAPE,
        )
        if (start, end) == (0, LARGEST):
            return x
        last = size if end == LARGEST else end
        if end != LARGEST and self._ranges.lower(size) < end:
            last = sympy.Min(size, end)
        length = last - start if self._ranges.lower(last) >= start else sympy.Max(last - start, 0)
        return self._cut(x, dim, start, max(end - start, 0), size_of(length))

    def concat(self, parts: Sequence[Value], dim: int, total: Size | None = None) -> Value:
        """As torch.cat. `total` promises what the parts' run-time sizes add up to."""
        self._floats(*parts)
        for part in parts[1:]:
            self._check_fit(parts[0], part, axis_of(dim, parts[0].ndim))
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _MAX_CONCAT:
            step = -(-len(parts) // _MAX_CONCAT)
            runs = [self.concat(parts[i : i + step], dim) for i in range(0, len(parts), step)]
            return self.concat(runs, dim, total)
        order = self._shared_order(parts)
        tensors = [self._dense(part, order) for part in parts]
        axis = order.index(dim % len(order))
        shape = list(tensors[0].shape)
        shape[axis] = size_of(sum(t.shape[axis] for t in tensors) if total is None else total)
        tensor = self._layout.moved(lambda *data: torch.cat(data, axis), tensors, shape)
        tensor = tensor or self._layout.node(f"Concatenate{len(parts)}", tensors, shape, axis=axis)
        return self._value(tensor, order)

    def pad(self, x: Value, dim: int, before: int, after: int, value: float = 0.0) -> Value:
        """Adds constant elements at the ends of one axis."""
        return self._pad(x, {axis_of(dim, x.ndim): (before, after)}, value)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """As Tensor.expand, to fixed sizes."""
        check(len(shape) >= x.ndim, f"{list(x.shape)} cannot expand to {list(shape)}")
        x = self._raised(x, len(shape))
        for dim, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
            if new != -1 and not same(old, new):
                check(
                    old == 1 or is_dynamic(old) or is_dynamic(new), f"{old} cannot expand to {new}"
                )
                sizes = [self.fixed(new, "size") if d == dim else 1 for d in range(x.ndim)]
                x = x * self.constant(torch.ones(sizes), x.dtype)
        return x

    def full_like(self, x: Value, value: float, dims: Sequence[int] | None = None) -> Value:
        """Returns one number in x's run-time sizes along `dims` (by default all), and size 1
        elsewhere.
        """
        self._floats(x)
        kept = range(x.ndim) if dims is None else [dim % x.ndim for dim in dims]
        dynamic = [dim for dim in kept if is_dynamic(x.shape[dim])]
        sizes = [x.shape[dim] if dim in kept else 1 for dim in range(x.ndim)]
        if not dynamic:
            return self.expand(self.constant(value, x.dtype), sizes)
        if len(dynamic) == x.ndim:
            return self.squeeze(
                self.full_like(self.unsqueeze(x, 0), value, [d + 1 for d in kept]), 0
            )
        # Cutting to nothing and padding keeps the sizes, and none of the data, NaN included.
        others = [dim for dim in range(x.ndim) if dim not in dynamic]
        for dim in others:
            x = self._cut(x, dim, LARGEST - 1, 1, 0)
        return self._pad(x, {dim: (sizes[dim], 0) for dim in others}, value)

    def _check_fit(self, first: Value, second: Value, dim: int) -> None:
        pairs = enumerate(zip(first.shape, second.shape, strict=False))
        differ = any(a != b and d != dim and not dynamic_count((a, b)) for d, (a, b) in pairs)
        shapes = f"{list(first.shape)} and {list(second.shape)}"
        check(first.ndim == second.ndim and not differ, f"{shapes} do not join along axis {dim}")

    def _every(self, x: Value, dim: int, step: int) -> Value:
        check(step > 0, "a step must be positive")
        fixed = not is_dynamic(x.shape[dim])
        self.require(fixed, "it steps along a dynamic axis", Cause.DYNAMIC_SHAPE)
        if x.is_constant:  # Padding it first could count as swelling the file.
            axis = x.axes[dim]
            key = (*[slice(None)] * axis, slice(None, None, step))
            shape = [-(-n // step) if a == axis else n for a, n in enumerate(x.tensor.shape)]
            picked = self._layout.moved(lambda data: data[key], [x.tensor], shape)
            assert picked
            return self._value(picked, x.order)
        x = self.pad(x, dim, 0, -x.shape[dim] % step)
        runs = self.reshape(x, (*x.shape[:dim], x.shape[dim] // step, step, *x.shape[dim + 1 :]))
        return self.squeeze(self.slice(runs, dim + 1, 0, 1), dim + 1)

    def _raised(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.ndim) + x.shape)

    def _shared_order(self, values: Sequence[Value]) -> tuple[int, ...]:
        """The layout in which values of one rank meet: that of the largest one computed."""
        plain = tuple(range(values[0].ndim))
        computed = [v for v in values if not v.is_constant] or values
        weights = [product(map(self.upper_bound, v.shape)) for v in computed]
        largest = [v for v, weight in zip(computed, weights, strict=True) if weight == max(weights)]
        if all(v.order != plain for v in largest):
            return largest[0].order
        # A block's input is often at hand in the layout of its result already.
        for order in (v.order for v in largest if v.order != plain):
            if all(v.order == order or self._layout.is_at_hand(v, order) for v in largest):
                return order
        return plain

    def _cut(self, x: Value, dim: int, start: int, most: int, length: Size) -> Value:
        tensor, axis = x.tensor, x.axes[dim]
        shape = [length if a == axis else size for a, size in enumerate(tensor.shape)]
        cut = self._layout.moved(lambda data: data.narrow(axis, start, length), [tensor], shape)
        cut = cut or self._layout.node(
            "StaticSlice",
            [tensor],
            shape,
            num_dims=x.ndim,
            offsets=[start if a == axis else 0 for a in range(x.ndim)],
            sizes=[most if a == axis else 0 for a in range(x.ndim)],  # 0 means all.
        )
        return self._value(cut, x.order)

    def _pad(self, x: Value, amounts: dict[int, tuple[int, int]], value: float) -> Value:
        self._floats(x)
        pairs = [amounts.get(dim, (0, 0)) for dim in x.order]
        flat = [self.fixed(n, "padding") for pair in reversed(pairs) for n in pair]
        self.require(min(flat, default=0) >= 0, "its padding is negative")
        if not any(flat):
            return x
        tensor, value = x.tensor, float(self.fixed(value, "fill value"))
        shape = [size_of(size + sum(pair)) for size, pair in zip(tensor.shape, pairs, strict=True)]
        padded = self._layout.folded(lambda data: F.pad(data, flat, value=value), [tensor], shape)
        padded = padded or self._layout.node(
            "StaticConstantPad",
            [tensor],
            shape,
            pre_paddings=[pair[0] for pair in pairs],
            post_paddings=[pair[1] for pair in pairs],
            padding_value=value,
        )
        return self._value(padded, x.order)

    def _reshape_dynamic(self, x: Value, shape: Shape, groups: Groups | None) -> Value:
        refusal = Refusal(
            f"XNNPACK's reshape infers one size, and {list(x.shape)} to {list(shape)} needs more",
            Cause.DYNAMIC_SHAPE,
        )
        if groups is None:
            raise refusal
        for group in reversed(groups):  # From the back, so that earlier axes keep their places.
            old, new = group.old, group.new
            olds, news = [x.shape[d] for d in old], [shape[d] for d in new]
            if len(old) == len(new) == 1:
                continue
            if dynamic_count(olds) or max(product(olds[:-1]), product(news[:-1])) > _MAX_PIECES:
                raise refusal
            dim = old[-1]
            for outer in reversed(old[:-1]):
                x = self.concat(
                    [self.slice(x, outer, i, i + 1) for i in range(x.shape[outer])], dim
                )
            for count in news[:-1]:
                if dim == 0 or x.shape[dim - 1] != 1:
                    x, dim = self.unsqueeze(x, dim), dim + 1
                step = x.shape[dim] // count
                pieces = [self.slice(x, dim, i * step, (i + 1) * step) for i in range(count)]
                x = self.concat(pieces, dim - 1)
        return self._move_units(x, shape)

    def _move_units(self, x: Value, shape: Shape) -> Value:
        """Adds, drops and moves axes of size 1."""
        surplus = x.ndim - len(shape)
        if surplus < 0 or surplus % 2:
            rank = max(len(shape), x.ndim + 1)
            if rank > MAX_RANK:
                raise rank_refusal(rank)
            tensor, added = x.tensor, rank - x.ndim
            ones = self._layout.graph.constant(torch.ones((1,) * rank, dtype=x.dtype))
            raised = self._layout.node("Multiply", [tensor, ones], (1,) * added + tensor.shape)
            x = self._value(raised, (*range(added), *(d + added for d in x.order)))
        while x.ndim > len(shape):  # A mean over two axes of size 1 drops them.
            units = [d for d in range(x.ndim) if x.shape[d] == 1][:2]
            rest = [d for d in range(x.ndim) if d not in units]
            x = self._value(self._pool_axes(self._dense(x, [*rest[:-1], *units, rest[-1]]), False))
        ones_at = iter(d for d in range(x.ndim) if x.shape[d] == 1)
        others_at = iter(d for d in range(x.ndim) if x.shape[d] != 1)
        return self.permute(x, [next(ones_at if size == 1 else others_at) for size in shape])

    def _pool_axes(self, tensor: Tensor, keep: bool) -> Tensor:
        """The mean over axes -3 and -2."""
        shape = (*tensor.shape[:-3], *((1, 1) if keep else ()), tensor.shape[-1])
        return self._layout.node("GlobalAvgPooling2d", [tensor], shape, flags=0x40 if keep else 0)
