"""Reductions, made from the one that XNNPACK has: a mean over axes -3 and -2."""

import math
from collections.abc import Sequence

import torch

from xnnconfigs.builder.core import axis_of
from xnnconfigs.builder.matmul import Matmuls
from xnnconfigs.builder.value import Value
from xnnconfigs.core.sizes import dynamic_count, is_dynamic, product

_LONGEST_ROW = 4096


def _axes(x: Value, dims: Sequence[int]) -> list[int]:
    return sorted({axis_of(dim, x.ndim) for dim in dims}) if x.ndim else []


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _is_pooled_as_it_lies(x: Value, dims: list[int]) -> bool:
    return x.ndim > 3 and dims == [x.ndim - 3, x.ndim - 2] and list(x.order) == sorted(x.order)


class Reductions(Matmuls):
    def mean(self, x: Value, dims: Sequence[int], keepdim: bool = True) -> Value:
        """Returns the mean over some axes, accumulated in float32."""
        self._floats(x)
        dims = _axes(x, dims)
        count = product(x.shape[dim] for dim in dims)
        # XNNPACK's mean accumulates in float32 by itself. The matmuls that stand in for it do not.
        is_pooled = bool(dims) and x.order[-1] not in dims and dynamic_count(x.shape) <= 1
        is_half = x.dtype == torch.float16 and is_pooled and not is_dynamic(count)
        wide = x if is_half else self.cast(x, torch.float32)
        if is_dynamic(count):
            result = self.sum(wide, dims) / self._count(wide, dims)
        elif not keepdim and _is_pooled_as_it_lies(x, dims):
            return self.cast(self._value(self._pool_axes(self._dense(wide), False)), x.dtype)
        else:
            result = self._rough_mean(wide, dims)
        return self.cast(result if keepdim else self.squeeze(result, *dims), x.dtype)

    def sum(self, x: Value, dims: Sequence[int], keepdim: bool = True) -> Value:
        """Returns the sum over some axes, in float32. Sums of whole numbers are exact."""
        self._floats(x)
        dims = _axes(x, dims)
        result = self.cast(x, torch.float32)
        fixed = [dim for dim in dims if not is_dynamic(x.shape[dim])]
        result, scale = self._scaled_sum(result, fixed)
        for dim in sorted(set(dims) - set(fixed), reverse=True):
            rows = self.transpose(result, dim, -1)
            ones = self.reshape(self.full_like(rows, 1.0, [-1]), (x.shape[dim], 1))
            result = self.transpose(rows @ ones, dim, -1)
        result *= scale
        return self.cast(result if keepdim else self.squeeze(result, *dims), x.dtype)

    def softmax(self, x: Value, dim: int) -> Value:
        """As torch.softmax, in float32."""
        self._floats(x)
        if x.ndim == 0:
            return self.squeeze(self.softmax(self.unsqueeze(x, 0), 0), 0)
        dim = axis_of(dim, x.ndim)
        spare = int(self._ranges.may_be_empty(x.shape[dim]))
        wide = self.pad(self.cast(x, torch.float32), dim, spare, 0, -math.inf)
        order = [*(d for d in wide.order if d != dim), dim]
        tensor = self._dense(wide, order)
        result = self._value(self._layout.node("Softmax", [tensor], tensor.shape), order)
        return self.cast(self.slice(result, dim, spare), x.dtype)

    def _scaled_sum(self, x: Value, dims: Sequence[int]) -> tuple[Value, int]:
        """The sum over fixed axes divided by a power of two, which loses no bit, and that power."""
        scale = 1
        for dim in (d for d in x.order if d in dims):
            size = x.shape[dim]
            padded = _power_of_two(size)
            if dim == x.order[-1] and 1 < size <= _LONGEST_ROW:
                x = self._weighted_sum(x, dim, 1 / padded)
            else:
                x = self._rough_mean(self.pad(x, dim, 0, padded - size), [dim])
            scale *= padded
        return x, scale

    def _count(self, x: Value, dims: Sequence[int]) -> Value:
        """How many elements these axes hold at run time."""
        return self.sum(self.full_like(x, 1.0, dims), dims)

    def _rough_mean(self, x: Value, dims: Sequence[int]) -> Value:
        """It multiplies by a rounded 1 / n, so the mean of 41 ones is not 1."""
        while pending := [d for d in x.order if d in dims and x.shape[d] != 1]:
            x = self._mean_of_some(x, pending)
        return x

    def _mean_of_some(self, x: Value, dims: list[int]) -> Value:
        """Reduces at least one of the axes, which come in the order of memory."""
        order, innermost = x.order, x.order[-1]
        if innermost in dims and not is_dynamic(x.shape[innermost]):
            # XNNPACK's mean is slow along the innermost axis, and a matmul with one row is not.
            if len(dims) > 1:
                dims = dims[:-1]
            elif x.shape[innermost] <= _LONGEST_ROW:
                return self._weighted_sum(x, innermost, 1 / x.shape[innermost])
        tensor, first = self._dense(x, order), order.index(dims[0])
        last = first + 1
        while last < x.ndim and (order[last] in dims or tensor.shape[last] == 1):
            last += 1
        runs = tensor.shape[:first], tensor.shape[first:last], tensor.shape[last:]
        kept = (*runs[0], *(1 for _ in runs[1]), *runs[2])
        if x.ndim >= 3 and kept == (*tensor.shape[:-3], 1, 1, tensor.shape[-1]):
            return self._value(self._pool_axes(tensor, True), order)
        outer, reduced, inner = map(product, runs)
        if dynamic_count((outer, reduced, inner)) <= 1 and dynamic_count(kept) <= 1:
            pooled = self._pool_axes(
                self._layout.reshaped(tensor, (outer, 1, reduced, inner)), True
            )
            return self._value(self._layout.reshaped(pooled, kept), order)
        dim, size = dims[-1], x.shape[dims[-1]]
        if not is_dynamic(size):
            return self._weighted_sum(x, dim, 1 / size)
        units = [d for d in order if x.shape[d] == 1]
        if x.ndim < 3 or not units:
            return self.squeeze(self._mean_of_some(self.unsqueeze(x, -1), [dim]), -1)
        rest = [d for d in order if d not in (dim, units[0])]
        moved = [*rest[:-1], units[0], dim, rest[-1]]
        return self._value(self._pool_axes(self._dense(x, moved), True), moved)

    def _weighted_sum(self, x: Value, dim: int, weight: float) -> Value:
        row = self.constant(torch.full((1, x.shape[dim]), weight))
        return self.transpose(self.linear(self.transpose(x, dim, -1), row), dim, -1)
