"""The ways to call a decoder on a cache of fixed capacity, and the first that suits a model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.checking import comparison
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders.decoding import DecoderStep, Head, Window, step_inputs
from xnnconfigs.hub.plan import tokens, traced

_PROBED = 2


@dataclass(frozen=True)
class Way:
    gives_positions: bool = False
    """For a model that does not count them from its cache."""
    mask_length: int | None = None
    """For one that would make a mask as long as the text so far, which no trace can."""
    hides_free_rows: bool = False
    """For one that takes the length of its keys for the length of the text."""

    def __call__(self, model: Any, cache: Any, ids: torch.Tensor) -> torch.Tensor:
        inputs = {"input_ids": ids}
        if self.gives_positions:
            inputs["position_ids"] = torch.arange(ids.shape[1])[None] + cache.get_seq_length()
        if self.mask_length:
            inputs["attention_mask"] = torch.ones(1, self.mask_length, dtype=torch.long)
        if self.hides_free_rows:
            cache = caches.filled_part(cache, ids.shape[1])
        return caches.logits_of(model, cache, **inputs)

    @property
    def on_a_growing_cache(self) -> "Way":
        return replace(self, mask_length=None, hides_free_rows=False)


@dataclass(frozen=True)
class Traced:
    way: Way
    program: ExportedProgram


@dataclass(frozen=True)
class Decoder:
    model: Any
    filled: Any  # A cache after one call.
    window: Window
    head: Head

    def traced(self, ids: torch.Tensor, logits: torch.Tensor) -> Traced:
        """`logits` are the model's for `ids`, without a cache."""
        window, errors, unbounded = self.window, [], []
        example = tokens(self.model, 1, window.example), torch.arange(window.example)
        for way in self._ways(ids, logits):
            try:
                program = traced(self._step(way), example, window.bounds)
            except Exception as error:  # Each model rejects a way with an error of its own.
                errors.append(error)
                continue
            if not any(map(_is_unbounded, program.graph.nodes)):
                return Traced(way, program)
            unbounded.append(Traced(way, program))
        if not unbounded:
            raise errors[0]
        return unbounded[0]  # A rewrite may yet bound that size.

    def _ways(self, ids: torch.Tensor, logits: torch.Tensor) -> Iterator[Way]:
        """Those that give these logits come first. Rounding may spoil all, so the rest follow."""
        doubtful = []
        placed = Way(gives_positions=True)
        masked = replace(placed, mask_length=self.window.capacity)
        for way in (Way(), placed, masked, Way(hides_free_rows=True)):
            if self._gives(way, ids, logits):
                yield way
            else:
                doubtful.append(way)
        yield from doubtful

    def _gives(self, way: Way, ids: torch.Tensor, logits: torch.Tensor) -> bool:
        step = self._step(way)
        try:
            for at in range(_PROBED):
                got = step(*step_inputs(ids, range(at, at + 1)))
        except Exception:
            return False
        return not differs(self.model, got, self.head.last(logits[:, :_PROBED].float()))

    def _step(self, way: Way) -> DecoderStep:
        return DecoderStep(self.model, way, self.filled, self.window.capacity, self.head)


def differs(model: Any, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    tolerance = comparison.whole_model_tolerance(model.dtype)
    return bool(comparison.difference([got], [wanted], tolerance).problem)


def _is_unbounded(node: torch.fx.Node) -> bool:
    """As a mask whose length is read from the cache. The sizes of experts have no bound yet."""
    is_made = fx.base_name(node) in ("ones", "full", "arange")
    return is_made and any(fx.size_range(node, n)[1] is None for n in fx.data_sizes(node))
