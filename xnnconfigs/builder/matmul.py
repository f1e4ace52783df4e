"""Matmuls. XNNPACK's batched matmul fails on an empty side, so such a side is padded."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from xnnconfigs.builder.core import check
from xnnconfigs.builder.elementwise import Elementwise, broadcast
from xnnconfigs.builder.graph import Quantization, Tensor
from xnnconfigs.builder.value import Value
from xnnconfigs.core.refusal import Cause
from xnnconfigs.core.sizes import is_dynamic, same

_TRANSPOSE_B = _TRANSPOSE_WEIGHTS = 0x1
_GROUP_STEP = 32
_NARROW = 8
MOST_HALF_TERMS = 1024
Layer = Callable[[Value, Value, Value | None], Value]


def _check_depth(left: Value, right: Value, dim: int) -> None:
    problem = f"{list(left.shape)} and {list(right.shape)} have no matmul"
    check(left.ndim and right.ndim, problem)
    a, b = left.shape[-1], right.shape[dim]
    check(a == b or is_dynamic(a) or is_dynamic(b), problem)


def _is_narrow(matrix: Value) -> bool:
    return not is_dynamic(matrix.shape[1]) and matrix.shape[1] <= _NARROW


class Matmuls(Elementwise):
    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """As F.linear. A constant weight is packed once, at load."""
        self._floats(x, weight, bias)
        _check_depth(x, weight, -1)
        if x.dtype == torch.float16 and not weight.is_constant:  # Its depth may be any.
            return self._in_float32(self.linear, x, weight, bias)
        if weight.ndim == 1:
            result = self.squeeze(self.linear(x, self.unsqueeze(weight, 0)), -1)
        elif not weight.is_constant:
            result = self.matmul(x, self.transpose(weight, 0, 1))
        elif x.dtype == torch.float16 and weight.shape[1] > MOST_HALF_TERMS:
            return self._in_blocks(x, -1, weight, bias, weight.shape[1], self.linear)
        elif bias and bias.is_constant and bias.shape == weight.shape[:1]:
            return self._fully_connected(x, self._dense(weight), self._dense(bias))
        else:
            result = self._fully_connected(x, self._dense(weight), None)
        return result + bias if bias else result

    def quantized_linear(
        self,
        x: Value,
        weight: Value,
        scales: Value,
        bias: Value | None,
        bits: int,
        quantize_input: bool = True,
    ) -> Value:
        """As linear, with each row of x quantized to 8 bits, and a symmetric int8 weight.

        Its values fit in `bits`, 8 or 4. `scales` is [outputs, groups]; groups need 4 bits.
        A uint8 weight holds two 4-bit values in each byte, each plus 8, the first in the low half.
        Without `quantize_input`, x stays as it is, and there can be no groups.
        """
        self._floats(x)
        fixed = all(v.is_constant for v in (weight, scales, bias) if v)
        self.require(fixed, "its weight or bias is not a constant")
        offsets = None
        if bias:
            check(bias.shape == weight.shape[:1], "the bias must have one entry for each output")
            offsets = self._dense(bias)
            offsets = self._layout.derived(torch.Tensor.float, [offsets], bias.shape, torch.float32)
        stored = self._quantized_weight(weight, scales, bits)
        _check_depth(x, self._value(stored), -1)
        rule = "XNNPACK takes groups only if the input is quantized too"
        self.require(quantize_input or scales.shape[1] == 1, rule, Cause.QUANTIZATION)
        wide = self.cast(x, torch.float32)
        if quantize_input:
            return self.cast(self._fully_connected(wide, stored, offsets, True), x.dtype)
        result = self._fully_connected(wide, stored, None)  # This kernel would scale a bias too.
        return self.cast(result + self._value(offsets) if offsets else result, x.dtype)

    def matmul(self, a: Value, b: Value) -> Value:
        """As torch.matmul."""
        self._floats(a, b)
        _check_depth(a, b, -2 if b.ndim > 1 else -1)
        if b.is_constant and b.ndim <= 2:
            return self.linear(a, self.transpose(b, 0, -1))
        if a.ndim == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b), -2 if b.ndim > 1 else -1)
        if b.ndim == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), -1)
        empty = self._ranges.may_be_empty
        if empty(a.shape[-1]):
            a, b = self.pad(a, -1, 1, 0), self.pad(b, -2, 1, 0)
        spare = []
        for dim in range(-max(a.ndim, b.ndim), 0):
            left = a.shape[dim] if -dim <= a.ndim and dim != -1 else 1
            right = b.shape[dim] if -dim <= b.ndim and dim != -2 else 1
            if (empty(left) or empty(right)) and not same(left, right):
                a = a if left == 1 else self.pad(a, dim, 1, 0)
                b = b if right == 1 else self.pad(b, dim, 1, 0)
                spare.append(dim)
        result = self._batched(a, b)
        for dim in spare:
            result = self.slice(result, dim, 1)
        return result

    def _in_float32(self, layer: Layer, x: Value, weight: Value, bias: Value | None) -> Value:
        wide = partial(self.cast, dtype=torch.float32)
        return self.cast(layer(wide(x), wide(weight), bias and wide(bias)), x.dtype)

    def _in_blocks(
        self,
        x: Value,
        dim: int,
        weight: Value,
        bias: Value | None,
        terms: int,
        layer: Layer,
    ) -> Value:
        """Arm sums in float16, where 2,048 + 1 is 2,048. So blocks are added in float32."""
        channels = weight.shape[1]
        blocks = math.ceil(channels / (MOST_HALF_TERMS // (terms // channels)))
        step = math.ceil(channels / blocks)
        parts = []
        for at in range(0, channels, step):
            block = self.slice(x, dim, at, at + step), self.slice(weight, 1, at, at + step)
            parts.append(self.cast(layer(*block, None if at else bias), torch.float32))
        return self.cast(sum(parts[1:], parts[0]), x.dtype)

    def _batched(self, a: Value, b: Value) -> Value:
        left = self._dense(a)
        swapped = self.transpose(b, -1, -2)
        # XNNPACK mangles a matmul of one transpose with itself, unless the flag is set.
        flagged = b.axes[-2] > b.axes[-1] or b.tensor is a.tensor
        right = self._dense(swapped if flagged else b)
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        # A batched matmul would take each matrix of `a` on its own, and has no narrow kernel.
        if b.ndim == 2 and (a.ndim > 2 or (flagged and _is_narrow(b))):
            flags = 0 if flagged else _TRANSPOSE_WEIGHTS
            inputs = [left, right, None]
            return self._value(self._layout.node("FullyConnected", inputs, shape, flags=flags))
        flags = _TRANSPOSE_B if flagged else 0
        return self._value(
            self._layout.node("BatchMatrixMultiply", [left, right], shape, flags=flags)
        )

    def _quantized_weight(self, weight: Value, scales: Value, bits: int) -> Tensor:
        is_packed = weight.dtype == torch.uint8 and bits == 4
        is_plain = weight.dtype == torch.int8 and bits in (4, 8)
        check(is_packed or is_plain, "a weight is int8, of 4 or 8 bits")
        check(weight.ndim == scales.ndim == 2, "a weight and its scales are matrices")
        (rows, columns), groups = weight.shape, scales.shape[1]
        columns *= 2 if is_packed else 1
        fits = scales.shape[0] == rows and columns % groups == 0
        check(fits, f"scales {list(scales.shape)} do not fit a weight {list(weight.shape)}")
        group_size = columns // groups if groups > 1 else None
        if group_size:
            self.require(
                bits == 4 and group_size % _GROUP_STEP == 0,
                f"it has {bits}-bit groups of {group_size}, and XNNPACK's groups have 4 bits "
                f"and a multiple of {_GROUP_STEP} weights",
                Cause.QUANTIZATION,
                f"Quantize per channel, or to 4 bits in groups of {_GROUP_STEP}.",
            )
        elif columns % 2:  # Two 4-bit values share a byte.
            bits = 8
        form = Quantization(bits, scales=self._dense(scales).data, group_size=group_size)
        return replace(self._dense(weight), shape=(rows, columns), quantization=form)

    def _fully_connected(
        self, x: Value, weight: Tensor, bias: Tensor | None, quantize_input: bool = False
    ) -> Value:
        if x.ndim == 1:
            row = self.unsqueeze(x, 0)
            return self.squeeze(self._fully_connected(row, weight, bias, quantize_input), 0)
        order = x.order if x.order[-1] == x.ndim - 1 else tuple(range(x.ndim))
        rows = self._dense(x, order)
        if quantize_input:
            quantized = Tensor(rows.shape, torch.int8, quantization=Quantization(is_dynamic=True))
            rows = self._layout.graph.add("Convert", [rows], quantized)
        shape = (*rows.shape[:-1], weight.shape[0])
        return self._value(
            self._layout.node("FullyConnected", [rows, weight, bias], shape, x.dtype), order
        )
