"""Matrix products. XNNPACK's batched product fails on an empty side, so such a side is padded."""

from dataclasses import replace

import torch

from xnnconfigs.builder.core import Value
from xnnconfigs.builder.elementwise import Elementwise, broadcast
from xnnconfigs.builder.graph import Tensor, WeightScales
from xnnconfigs.sizes import same

_TRANSPOSE_B = 0x1


class Products(Elementwise):
    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        """As F.linear. A constant weight is packed once, at load."""
        self._floats(x, weight, *([bias] if bias else []))
        if weight.ndim == 1:
            result = self.squeeze(self.linear(x, self.unsqueeze(weight, 0)), -1)
        elif not weight.is_constant:
            result = self.matmul(x, self.transpose(weight, 0, 1))
        elif bias and bias.is_constant and bias.shape == weight.shape[:1]:
            return self._fully_connected(x, self._dense(weight), self._dense(bias))
        else:
            result = self._fully_connected(x, self._dense(weight), None)
        return result + bias if bias else result

    def quantized_linear(
        self, x: Value, weight: Value, scales: Value, bias: Value | None, bits: int
    ) -> Value:
        """As linear, with each row of x quantized to 8 bits, and a symmetric int8 weight.

        Its values fit in `bits`, 8 or 4. `scales` is [outputs, groups]; groups need 4 bits.
        """
        self._floats(x)
        constants = [weight, scales, *([bias] if bias else [])]
        self.require(all(v.is_constant for v in constants), "its weight or bias is not a constant")
        groups = scales.shape[1]
        group_size = weight.shape[1] // groups if groups > 1 else None
        form = WeightScales(self._dense(scales).data, bits, group_size)
        offsets = self._dense(bias) if bias else None
        if offsets:
            offsets = self._derived(torch.Tensor.float, [offsets], offsets.shape, torch.float32)
        return self._fully_connected(x, replace(self._dense(weight), weight_scales=form), offsets)

    def matmul(self, a: Value, b: Value) -> Value:
        """As torch.matmul."""
        self._floats(a, b)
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

    def _batched(self, a: Value, b: Value) -> Value:
        left = self._dense(a)
        swapped = self.transpose(b, -1, -2)
        # XNNPACK mangles a product of one transpose with itself, unless the flag is set.
        flagged = b._axes[-2] > b._axes[-1] or b._tensor is a._tensor
        right = self._dense(swapped if flagged else b)
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        flags = _TRANSPOSE_B if flagged else 0
        return self._value(self._add("BatchMatrixMultiply", [left, right], shape, flags=flags))

    def _fully_connected(self, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
        if x.ndim == 1:
            return self.squeeze(self._fully_connected(self.unsqueeze(x, 0), weight, bias), 0)
        order = x._order if x._order[-1] == x.ndim - 1 else tuple(range(x.ndim))
        rows = self._dense(x, order)
        if weight.weight_scales:
            quantized = Tensor(rows.shape, torch.int8, row_quantized=True)
            rows = self._graph.add("Convert", [rows], quantized)
        shape = (*rows.shape[:-1], weight.shape[0])
        return self._value(self._add("FullyConnected", [rows, weight, bias], shape, x.dtype), order)
