"""A decoder's state as buffers, which transformers' own cache layers read and write.

transformers' export wrappers return every token's logits, need a changed generation config, and
compute cross-attention's keys and values at each step. So we take only their cache layers.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.decoders.ring import RingLayer
from xnnconfigs.hub.task import Tensors

_RECURRENT = ("conv_states", "recurrent_states")
_KNOWN = (
    *(cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer),
    *(cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer),
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def growing_cache(model: Any) -> Any:
    """The cache that `generate` uses. One call with it shows what each layer keeps."""
    return cache_utils.DynamicCache(config=model.config)


def logits_of(model: Any, cache: Any, **inputs: Any) -> torch.Tensor:
    """Those of all tokens, in float32."""
    known = inspect.signature(model.forward).parameters
    inputs["cache" if "cache" in known else "past_key_values"] = cache
    return model(**inputs, use_cache=True).logits.float()


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _states(layer: Any, kind: str) -> dict[int, torch.Tensor]:
    return {at: x for at, x in getattr(layer, kind, {}).items() if x is not None}


def is_recurrent(filled: Any) -> bool:
    """Whether a layer carries a state from token to token, beyond a convolution's last inputs."""
    return any(_states(layer, "recurrent_states") for layer in filled.layers)


def goes_back(filled: Any) -> bool:
    """Whether it holds only keys and values, so that it can take a draft back."""
    return not any(_states(layer, kind) for layer in filled.layers for kind in _RECURRENT)


def windows(filled: Any) -> set[int]:
    return {layer.sliding_window for layer in filled.layers if hasattr(layer, "sliding_window")}


def longest_window(filled: Any) -> int | None:
    """Of the layers that a ring can hold."""
    return max((layer.sliding_window for layer in filled.layers if _slides(layer)), default=None)


def _slides(layer: Any) -> bool:
    return type(layer) is cache_utils.DynamicSlidingWindowLayer and _has_keys(layer)


def ring_lengths(filled: Any, ring: int | None) -> dict[int, int]:
    """By the index of each layer that is stored as a ring."""
    return {at: ring for at, layer in enumerate(filled.layers) if ring and _slides(layer)}


def skip(cache: Any, count: int, rings: Mapping[int, int] | None = None) -> None:
    """Moves a growing cache on, as if it held what the file's holds where nothing was written."""
    for at, layer in enumerate(cache.layers) if count else ():
        if _has_keys(layer):
            ring = (rings or {}).get(at)
            layer.update(*(_unwritten(x, count, ring) for x in (layer.keys, layer.values)))
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear += count


def _unwritten(held: torch.Tensor, count: int, ring: int | None) -> torch.Tensor:
    """Zeros, or what a ring still holds from its last turn."""
    if ring is None:
        return held.new_zeros(*held.shape[:2], count, held.shape[3])
    last_turn = torch.nn.functional.pad(held, (0, 0, ring, 0))[:, :, -ring:]
    return last_turn[:, :, torch.arange(count) % ring]


class State(torch.nn.ModuleList):
    def __init__(self, filled: Any, capacity: int, ring: int | None = None) -> None:
        for layer in filled.layers:
            if type(layer) not in _KNOWN:
                raise InputError(f"its cache has a {type(layer).__name__}, which is not exported")
        rings = ring_lengths(filled, ring)
        layers = enumerate(filled.layers)
        super().__init__(
            _LayerState(layer, rings.get(at, capacity), at in rings) for at, layer in layers
        )
        if not list(self.buffers()):
            raise InputError("the model keeps its state in none of transformers' cache layers")

    def forward(self, start: torch.Tensor) -> Any:
        """The cache, for a call whose first token is at this position."""
        return cache_utils.Cache(layers=[layer(start) for layer in self])


class RewindGuard(torch.nn.Module):
    """Makes a call fail that goes back to a position whose state is gone."""

    reached: torch.Tensor

    def __init__(self, reach: int, whole_up_to: int) -> None:
        """A call may start `reach` before the furthest end, or anywhere up to `whole_up_to`."""
        super().__init__()
        self.reach, self.whole_up_to = reach, whole_up_to
        self.register_buffer("reached", torch.zeros(1, dtype=torch.long), persistent=False)

    @classmethod
    def of(cls, filled: Any, ring: int | None) -> "RewindGuard | None":
        if not goes_back(filled):
            return cls(0, 0)
        window = longest_window(filled)
        return cls(ring - window + 1, ring) if ring and window else None

    def forward(self, positions: torch.Tensor, count: int) -> torch.Tensor:
        """Returns the first position of a call."""
        start = self.checked(positions[:1])
        self.advance(start, start + count)
        return start[0]

    def allows(self, start: torch.Tensor, capacity: int | None = None) -> torch.Tensor:
        """Position 0 starts a new text. All positions past `capacity` count as one."""
        reached = self.reached.clamp(max=capacity) if capacity else self.reached
        return (start == 0) | (start + self.reach >= reached) | (self.reached <= self.whole_up_to)

    def checked(self, start: torch.Tensor, capacity: int | None = None) -> torch.Tensor:
        """The runtime has no assertion, but it checks each index."""
        return start.index_select(0, (~self.allows(start, capacity)).long())

    def advance(self, start: torch.Tensor, end: torch.Tensor) -> None:
        self.reached.copy_(torch.maximum(self.reached * start.clamp(max=1), end))


class _LayerState(torch.nn.Module):
    def __init__(self, filled: Any, capacity: int, is_ring: bool) -> None:
        super().__init__()
        self.capacity, self.has_keys, self.is_ring = capacity, _has_keys(filled), is_ring
        self.states = {kind: list(_states(filled, kind)) for kind in _RECURRENT}
        self.count = getattr(filled, "number_of_states", 1)
        for name in ("keys", "values") if self.has_keys else ():
            like = getattr(filled, name)
            self._add(name, like, (1, like.shape[1], capacity, like.shape[3]))
        for kind in _RECURRENT:
            for at, like in _states(filled, kind).items():
                self._add(f"{kind}_{at}", like, like.shape)

    def _add(self, name: str, like: torch.Tensor, shape: Sequence[int]) -> None:
        self.register_buffer(name, untouched_zeros(shape, like.dtype), persistent=False)

    def forward(self, start: torch.Tensor) -> Any:
        if self.is_ring:
            layer: Any = RingLayer(self.capacity)
        elif not any(self.states.values()):
            layer = cache_utils.StaticLayer(self.capacity)
        elif self.has_keys:
            layer = cache_utils.LinearAttentionAndStaticFullAttentionLayer(
                self.capacity, number_of_states=self.count
            )
        else:
            layer = cache_utils.LinearAttentionLayer(self.count)
        layer.cumulative_length, layer.cumulative_length_linear = start.clone(), start.clone()
        layer.is_initialized = True
        if self.has_keys:
            _holding(layer, self.get_buffer("keys"), self.get_buffer("values"))
        for kind, indices in self.states.items():
            for at in indices:
                state = self.get_buffer(f"{kind}_{at}")
                getattr(layer, kind)[at] = state.mul_((start > 0).to(state.dtype))  # A new text.
                getattr(layer, f"is_{kind}_initialized")[at] = layer.has_previous_state[at] = True
                layer.device, layer.dtype = state.device, state.dtype
                if kind == "conv_states":
                    layer.conv_kernel_size[at] = state.shape[-1]
        return layer


class _FilledPart(cache_utils.DynamicLayer):
    """Writes to a layer of fixed capacity, and shows what a growing one would hold."""

    def __init__(self, whole: Any, length: int) -> None:
        super().__init__()
        self.whole, self.length, self.is_initialized = whole, length, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.length += keys.shape[2]
        return tuple(x[:, :, : self.length] for x in self.whole.update(keys, values))

    def get_seq_length(self) -> int:
        return self.length


class _Counted(_FilledPart):
    """Shows all of its rows, and their count as a number."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.length += keys.shape[2]
        return self.whole.update(keys, values)

    def get_mask_sizes(self, query_length: int) -> Any:
        return self.whole.get_mask_sizes(query_length)


def filled_part(cache: Any, count: int) -> Any:
    """A cache of keys and values with no free rows, for a call with `count` tokens."""
    length = _length_of(cache)
    torch._check(length + count <= cache.layers[0].max_cache_len)
    return cache_utils.Cache(layers=[_FilledPart(layer, length) for layer in cache.layers])


def counted(cache: Any) -> Any:
    """For a model that makes a range from its cache's length, whose size a tensor would hide."""
    length = _length_of(cache)
    return cache_utils.Cache(layers=[_Counted(layer, length) for layer in cache.layers])


def _length_of(cache: Any) -> int:
    length = cache.get_seq_length().item()
    torch._check(length >= 0)
    torch._check(length < cache.layers[0].max_cache_len)
    return length


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """They take no memory until they are written, and a large model's cache takes a gigabyte."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return torch.from_numpy(np.zeros(count, np.uint8)).view(dtype).view(*shape)


def _holding(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
    return layer


def cache_of(tensors: Sequence[torch.Tensor]) -> Any:
    """A full cache of keys and values, layer by layer."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return cache_utils.Cache(layers=[_holding(cache_utils.DynamicLayer(), *pair) for pair in pairs])


def tensors_of(cache: Any) -> Tensors:
    return tuple(x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values))


def without_windows(model: Any) -> Any:
    """A growing cache that keeps all keys, as the file's does."""
    cache = growing_cache(model)
    for at, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            cache.layers[at] = cache_utils.DynamicLayer()
    return cache
