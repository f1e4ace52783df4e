"""The part that all norms share."""

import math
from functools import partial

import torch

from xnnconfigs.builder.reductions import Reductions
from xnnconfigs.builder.value import Value
from xnnconfigs.core.sizes import dynamic_count, is_dynamic

_LANES = 64


def _has_groups_innermost(x: Value, first: int) -> bool:
    """Whether it lies as in a channels-last group norm.

    Axis `first - 1` counts the groups, `first` the channels in each, and the later ones pixels.
    """
    if not 0 < first < x.ndim - 1 or dynamic_count(x.shape) > 1:
        return False
    if dynamic_count(x.shape[first - 1 : first + 1]) or x.shape[first - 1] == 1:
        return False
    order = [dim for dim in x.order if x.shape[dim] != 1]
    channels = [dim for dim in (first - 1, first) if dim in order]
    return order[-len(channels) :] == channels and max(order) > first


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
        mean = partial(self._rough_mean, dims=dims)
        if _has_groups_innermost(x, first):
            groups, members = shape[first - 1 : first + 1]
            wide = self.reshape(wide, (*shape[: first - 1], groups * members, *shape[first + 1 :]))
            mean = partial(self._mean_by_group, channels=first - 1, groups=groups)
        elif dynamic_count(shape) <= 1 and not is_dynamic(width) and not fewest_nodes:
            lanes = math.gcd(width, _LANES)  # In this shape, means are vector sums with no copy.
            wide = self.reshape(wide, (rows, 1, width // lanes, lanes))
            mean = partial(self._rough_mean, dims=[2, 3])

        for _ in range(2 if center else 0):  # What the first mean lost matters when it is large.
            wide -= mean(wide)
        variance = mean(self.square(wide)) + eps
        result = wide * self.rsqrt(variance, ordinary=self.fixed(eps, "eps") > 1e-30)
        result.tensor.normalized = True
        return self.cast(self.reshape(result, shape), x.dtype)

    def _mean_by_group(self, x: Value, channels: int, groups: int) -> Value:
        """Each channel gets its group's mean, since a broadcast along a short axis is slow.

        The pixels are reduced first and where they lie, so that the image is never copied.
        """
        by_channel = self._rough_mean(x, range(channels + 1, x.ndim))
        grouped = self.reshape(
            by_channel, (*x.shape[:channels], groups, x.shape[channels] // groups)
        )
        means = self._rough_mean(grouped, [channels + 1])
        spread = self.expand(means, [*[-1] * (channels + 1), grouped.shape[-1]])
        return self.reshape(spread, by_channel.shape)
