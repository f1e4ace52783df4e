"""One step of a decoder over transformers' static cache, for all tasks that generate text.

transformers' export wrappers return every token's logits, need a changed generation config, and
compute cross-attention's keys and values at each step. So this one takes only their cache layers.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.plan import Expectation, Subject, Tensors
from xnnconfigs.runtime.calls import Call

_CAPACITY, _CHUNK = 2048, 512
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings", "n_positions")
Run = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Window:
    capacity: int
    chunk: int

    @classmethod
    def of(cls, subject: Subject, capacity: int = _CAPACITY, chunk: int = _CHUNK) -> "Window":
        config = subject.model.config.get_text_config()
        known = (getattr(config, name, None) for name in _POSITION_LIMITS)
        capacity = subject.sizes.positions(next(filter(None, known), None), capacity)
        if (subject.sizes.chunk or 0) > capacity:
            raise InputError(f"a chunk cannot be longer than the capacity of {capacity}")
        return cls(capacity, subject.sizes.chunk or min(chunk, capacity))

    @property
    def example(self) -> int:
        """A number of tokens to trace with."""
        return min(self.chunk, 5)

    def expectations(
        self, method: str, x: torch.Tensor, logits: torch.Tensor, *rest: torch.Tensor
    ) -> Iterator[Expectation]:
        """Prefill, then three single steps. `logits` are eager's for all of x, with no cache."""
        length, start = x.shape[1], 0
        while start < length:
            end = max(start + 1, min(start + self.chunk, length - 3))
            inputs = [x[:, start:end].clone(), torch.arange(start, end), *rest]
            yield Expectation(Call(inputs, method), (logits[:, end - 1 : end].float(),))
            start = end

    def constants(self, model: Any) -> dict[str, Any]:
        """What ExecuTorch's runners read."""
        settings, text = model.generation_config, model.config.get_text_config()

        def setting(name: str) -> Any:
            value = getattr(settings, name, None)
            return getattr(text, name, None) if value is None else value

        ends = setting("eos_token_id")
        found = {
            "get_max_seq_len": self.chunk,
            "get_max_context_len": self.capacity,
            "get_vocab_size": text.vocab_size,
            "get_bos_id": setting("bos_token_id"),
            "get_eos_ids": [ends] if isinstance(ends, int) else ends,
            "decoder_start_token_id": setting("decoder_start_token_id"),
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": False,
            "enable_dynamic_shape": self.chunk > 1,
        }
        return {name: value for name, value in found.items() if value is not None}


def logits_of(model: Any, cache: Any, **inputs: Any) -> torch.Tensor:
    """The last token's, as float32[1, 1, vocabulary]."""
    known = inspect.signature(model.forward).parameters
    inputs["cache" if "cache" in known else "past_key_values"] = cache
    return model(**inputs, use_cache=True).logits[:, -1].unsqueeze(1).float()


def growing_cache() -> Any:
    """One eager call with this shows how many layers a model caches, and in which shapes."""
    return cache_utils.DynamicCache()


class Step(torch.nn.Module):
    """`run(model, cache, x, *rest)` on the positions from `positions[0]` on."""

    def __init__(self, model: torch.nn.Module, run: Run, filled: Any, capacity: int) -> None:
        super().__init__()
        self.model, self.run, self.capacity = model, run, capacity
        self.caches = torch.nn.ModuleList(_Layer(layer, capacity) for layer in filled.layers)
        if not self.caches:
            raise InputError(
                "the model keeps no keys and values, and only such caches are exported"
            )

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, positions, *rest = inputs
        layers = [cache(positions[0]) for cache in self.caches]
        return self.run(self.model, cache_utils.Cache(layers=layers), x, *rest)


class _Layer(torch.nn.Module):
    def __init__(self, filled: Any, capacity: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            like = getattr(filled, name)
            empty = like.new_zeros(1, like.shape[1], capacity, like.shape[3])
            self.register_buffer(name, empty, persistent=False)
        self.capacity = capacity

    def forward(self, start: torch.Tensor) -> Any:
        layer = cache_utils.StaticLayer(self.capacity)
        layer.cumulative_length = start.clone()
        return _holding(layer, self.get_buffer("keys"), self.get_buffer("values"))


def _holding(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
    return layer


def cache_of(tensors: Sequence[torch.Tensor]) -> Any:
    """A full cache of keys and values, layer by layer."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return cache_utils.Cache(layers=[_holding(cache_utils.DynamicLayer(), *pair) for pair in pairs])


def tensors_of(cache: Any) -> Tensors:
    return tuple(x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values))
