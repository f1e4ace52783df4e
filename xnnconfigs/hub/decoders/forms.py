"""The cheapest form of a decoder's state that gives the model's own logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from xnnconfigs.checking import difference
from xnnconfigs.core.errors import InputError, warn
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import recurrence
from xnnconfigs.hub.decoders.decoding import ContextLimits, DecoderStep, Head, step_inputs
from xnnconfigs.hub.task import Model, Sizes

_BLOCK = 64  # A block's work grows with the cube of its tokens.
PROBED = 6


def differs(model: Model, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    tolerance = difference.whole_model_tolerance(model.dtype)
    return bool(difference.difference([got], [wanted], tolerance).problem)


@dataclass(frozen=True)
class CacheLayout:
    model: Model
    run: Callable[..., torch.Tensor]
    filled: Any  # A cache after one call.
    limits: ContextLimits
    notes: tuple[str, ...] = ()  # Why it is not the cheapest form.

    def step(self, head: Head) -> DecoderStep:
        return DecoderStep(self.model, self.run, self.filled, self.limits, head)

    def gives(self, x: torch.Tensor, logits: torch.Tensor, spans: list[range]) -> bool:
        """`logits` are the model's for `x`, without a cache."""
        got = self.last_logits(x, spans)
        return got is not None and not differs(self.model, got, logits[:, spans[-1][-1]].float())

    def with_blocks(self, x: torch.Tensor, logits: torch.Tensor, sizes: Sizes) -> "CacheLayout":
        """A recurrent layer takes several tokens at once, or else the decoder takes only one."""
        if not caches.is_recurrent(self.filled):
            return self
        chunk = sizes.chunk or min(max(_BLOCK, sizes.logits or 1), self.limits.chunk)
        limits = replace(self.limits, chunk=chunk)
        if model := recurrence.in_blocks(self.model, max(chunk, PROBED)):
            form = replace(self, model=model, limits=limits)
            if form.gives(x, logits, limits.chunks(PROBED, most=PROBED // 2)):
                return form
        reason = "this model's recurrent layers take one token in each call"
        if (sizes.logits or 1) > 1:
            raise InputError(f"--logits cannot apply, since {reason}")
        if chunk > 1 and sizes.chunk:
            warn(f"The chunk is 1, since {reason}.")
        why = "gives other logits in blocks" if model else "has no form for several tokens"
        note = f"A prompt is read one token in each call, since this model's recurrence {why}."
        return replace(self, limits=replace(self.limits, chunk=1), notes=(*self.notes, note))

    def with_rings(self, x: torch.Tensor, drafts: int = 0) -> "CacheLayout":
        """Only if the model asks the cache for its mask's positions, as most do."""
        longest = caches.longest_window(self.filled)
        length = (longest or 0) + self.limits.chunk + drafts
        if not longest or length >= self.limits.capacity:
            return self
        form = replace(self, limits=replace(self.limits, ring=length))
        spans = [range(at, at + 1) for at in range(3)]  # Over the ring's end.
        got, wanted = (each.last_logits(x, spans, length - 2) for each in (form, self))
        if got is not None and wanted is not None and not differs(self.model, got, wanted):
            return form
        why = "does not run" if got is None or wanted is None else "gives other logits"
        note = f"Sliding windows keep whole caches, since this model {why} on a ring buffer."
        return replace(self, notes=(*self.notes, note))

    def reference_cache(self, model: Model) -> Any:
        """A growing one. To skip positions as a ring does, it must keep all keys."""
        return caches.without_windows(model) if self.limits.ring else caches.growing_cache(model)

    @property
    def rings(self) -> dict[int, int]:
        return caches.ring_lengths(self.filled, self.limits.ring)

    def last_logits(
        self, x: torch.Tensor, spans: list[range], first: int = 0
    ) -> torch.Tensor | None:
        step = self.step(Head())
        try:
            calls = (step_inputs(x, span) for span in spans)
            return [step(part, positions + first) for part, positions in calls][-1][:, -1]
        except Exception:  # Each model rejects a form with an error of its own.
            return None
