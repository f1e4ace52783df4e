"""The part that all norms share."""

import math

import torch

from xnnconfigs.builder.reductions import Reductions
from xnnconfigs.builder.value import Value
from xnnconfigs.core.sizes import dynamic_count, is_dynamic

_LANES = 64


class Norms(Reductions):
    def normalize(self, x: Value, first: int, eps: float, center: bool = True) -> Value:
        """Scales to a mean square of 1 over the axes from `first` on, in float32.

        With `center`, the mean is taken out first.
        """
        shape, dims = x.shape, list(range(first, x.ndim))
        rows, width = math.prod(shape[:first]), math.prod(shape[first:])
        wide = self.cast(x, torch.float32)
        # A decoder's RMS norm mostly sees one row, where a further node costs more than it saves.
        fewest_nodes = not center and is_dynamic(rows)
        if dynamic_count(shape) <= 1 and not is_dynamic(width) and not fewest_nodes:
            lanes = math.gcd(width, _LANES)  # In this shape, means are vector sums with no copy.
            wide, dims = self.reshape(wide, (rows, 1, width // lanes, lanes)), [2, 3]
        if center:
            wide -= self._rough_mean(wide, dims)
            wide -= self._rough_mean(wide, dims)  # What the first lost matters when it is large.
        variance = self._rough_mean(self.square(wide), dims) + eps
        result = wide * self.rsqrt(variance, ordinary=self.fixed(eps, "eps") > 1e-30)
        result.tensor.normalized = True
        return self.cast(self.reshape(result, shape), x.dtype)
