"""The ways to call a decoder on a cache of fixed capacity, and the first that suits a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders.decoding import ContextLimits
from xnnconfigs.hub.decoders.forms import CacheLayout
from xnnconfigs.hub.task import Subject


@dataclass(frozen=True)
class CallConvention:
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
    def on_a_growing_cache(self) -> "CallConvention":
        return replace(self, mask_length=None, hides_free_rows=False)


@dataclass(frozen=True)
class TracedDecoder:
    convention: CallConvention
    form: CacheLayout
    program: ExportedProgram


@dataclass(frozen=True)
class Decoder:
    subject: Subject
    filled: Any  # A cache after one call.
    limits: ContextLimits
    drafts: int | None = 0
    """How many a ring must have room for. With None, no cache is a ring."""

    def trace(
        self,
        ids: torch.Tensor,
        logits: torch.Tensor,
        traced: Callable[[CacheLayout], ExportedProgram],
    ) -> TracedDecoder:
        """`logits` are the model's for `ids`, without a cache."""
        errors, unbounded = [], []
        for convention in self._conventions(ids, logits):
            form = self._form(convention).with_blocks(ids, logits, self.subject.sizes)
            form = form if self.drafts is None else form.with_rings(ids, self.drafts)
            try:
                program = traced(form)
            except Exception as error:  # Each model rejects a way with an error of its own.
                errors.append(error)
                continue
            if not any(map(is_unbounded, program.graph.nodes)):
                return TracedDecoder(convention, form, program)
            unbounded.append(TracedDecoder(convention, form, program))
        if not unbounded:
            raise errors[0]
        return unbounded[0]  # A rewrite may yet bound that size.

    def _conventions(self, ids: torch.Tensor, logits: torch.Tensor) -> Iterator[CallConvention]:
        """Those that give these logits come first. Rounding may spoil all, so the rest follow."""
        doubtful = []
        placed = CallConvention(gives_positions=True)
        masked = replace(placed, mask_length=self.limits.capacity)
        for convention in (CallConvention(), placed, masked, CallConvention(hides_free_rows=True)):
            if self._form(convention).gives(ids, logits, [range(1), range(1, 2)]):
                yield convention
            else:
                doubtful.append(convention)
        yield from doubtful

    def _form(self, convention: CallConvention) -> CacheLayout:
        return CacheLayout(self.subject.model, convention, self.filled, self.limits)


def is_unbounded(node: torch.fx.Node) -> bool:
    """As a mask whose length is read from the cache. The sizes of experts have no bound yet."""
    is_made = fx.base_name(node) in ("ones", "full", "arange")
    return is_made and any(fx.size_range(node, n)[1] is None for n in fx.data_sizes(node))
