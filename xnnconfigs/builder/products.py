"""Matrix products. XNNPACK's batched product fails on an empty side, so such a side is padded."""

from dataclasses import replace

import torch

from xnnconfigs.builder.core import Value
from xnnconfigs.builder.elementwise import Elementwise, broadcast
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.refusal import Cause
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
            return self._fully_connected(x, weight, bias)
        else:
            result = self._fully_connected(x, weight, None)
        return result + bias if bias else result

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

    def _fully_connected(self, x: Value, weight: Value, bias: Value | None) -> Value:
        quantized = weight._tensor.weight_scales is not None
        self.require(
            quantized == x._quantize_rows and (not quantized or weight._axes == (0, 1)),
            "only one of its input and weight is quantized",
            Cause.QUANTIZATION,
        )
        if x.ndim == 1:
            row = replace(
                self.unsqueeze(replace(x, _quantize_rows=False), 0), _quantize_rows=quantized
            )
            return self.squeeze(self._fully_connected(row, weight, bias), 0)
        order = x._order if x._order[-1] == x.ndim - 1 else tuple(range(x.ndim))
        rows = self._dense(replace(x, _quantize_rows=False), order)
        if quantized:
            rows = self._graph.add(
                "Convert", [rows], Tensor(rows.shape, torch.int8, row_quantized=True)
            )
        offsets = self._dense(bias) if bias else None
        if offsets and quantized:
            offsets = self._derived(torch.Tensor.float, [offsets], offsets.shape, torch.float32)
        inputs = [rows, weight._tensor if quantized else self._dense(weight), offsets]
        shape = (*rows.shape[:-1], weight.shape[0])
        return self._value(self._add("FullyConnected", inputs, shape, x.dtype), order)
