"""The part that all norms share."""

import math

import torch

from xnnconfigs.builder.reductions import Reductions
from xnnconfigs.builder.value import Value
from xnnconfigs.core.sizes import dynamic_count, is_dynamic

_LANES = 64


def _inside_kept_axes(x: Value, first: int) -> list[int]:
    """The reduced axes that a kept one parts from the others, as in a channels-last group norm.

    Such data is reduced where it lies, which saves a transpose there and back.
    """
    order = [dim for dim in x.order if x.shape[dim] != 1]
    last_kept = max((at for at, dim in enumerate(order) if dim < first), default=0)
    inner = order[last_kept + 1 :]
    is_parted = any(dim >= first for dim in order[:last_kept])
    return inner if is_parted and not dynamic_count(x.shape[dim] for dim in inner) else []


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
        inner = _inside_kept_axes(x, first)
        if dynamic_count(shape) <= 1 and not is_dynamic(width) and not fewest_nodes and not inner:
            lanes = math.gcd(width, _LANES)  # In this shape, means are vector sums with no copy.
            wide, dims = self.reshape(wide, (rows, 1, width // lanes, lanes)), [2, 3]

        def spread(statistic: Value) -> Value:
            """A broadcast along a short innermost axis is slow."""
            if not inner:
                return statistic
            return self.expand(statistic, [n if d in inner else -1 for d, n in enumerate(shape)])

        for _ in range(2 if center else 0):  # What the first mean lost matters when it is large.
            wide -= spread(self._rough_mean(wide, dims))
        variance = self._rough_mean(self.square(wide), dims) + eps
        result = wide * spread(self.rsqrt(variance, ordinary=self.fixed(eps, "eps") > 1e-30))
        result.tensor.normalized = True
        return self.cast(self.reshape(result, shape), x.dtype)
