"""A sliding-window layer's cache, which holds its window and one chunk.

Position p lies in slot p % length. Attention does not care for the order of its keys, so only the
mask has to know which position each slot holds.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils


@dataclass(frozen=True)
class _Offsets:
    """transformers adds a cache's offset to its slots' numbers, and to its length."""

    by_slot: torch.Tensor

    def __radd__(self, other: torch.Tensor | int) -> torch.Tensor | int:
        return other + self.by_slot if isinstance(other, torch.Tensor) else other


class RingLayer(cache_utils.StaticLayer):
    is_sliding = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        count = keys.shape[2]
        slots = (torch.arange(count) + self.cumulative_length) % self.max_cache_len
        self.cumulative_length.add_(count)
        return self.keys.index_copy_(2, slots, keys), self.values.index_copy_(2, slots, values)

    def get_mask_sizes(self, query_length: int) -> Any:
        """A slot that was never written stands for a later position, which the mask hides."""
        length, last = self.max_cache_len, self.cumulative_length + (query_length - 1)
        slots, turn = torch.arange(length), last - last % length
        offsets = torch.where(slots + turn <= last, turn, (turn - length).clamp(min=0))
        return length, _Offsets(offsets)
