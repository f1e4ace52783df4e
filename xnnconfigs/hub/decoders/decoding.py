"""One step of a decoder, and the walk that checks it, for all tasks that generate text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, cycle, pairwise, takewhile
from typing import Any

import torch
import torch.nn.functional as F

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.inputs.spans import Route
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError, warn
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.task import Subject, Tensors, known_positions, text_limits
from xnnconfigs.runtime.calls import Call

HONOURS = ("capacity", "chunk", "logits")
_CAPACITY, _CHUNK = 2048, 512
# The walk's calls and positions, times the model's weights.
_WALK_CALLS, _WALK_POSITIONS = 4e9, 2e10
_MOST_CALLS, _LEAST_CALLS = 300, 7
_CALIBRATED_POSITIONS, _CALIBRATED_CHUNK = 512, 256
_LEAST_RUN = 80
_CERTAIN = 1e9


def setting(model: Any, name: str) -> Any:
    value = getattr(model.generation_config, name, None)
    return getattr(model.config.get_text_config(), name, None) if value is None else value


def start_token(model: Any) -> int:
    given = (setting(model, name) for name in ("decoder_start_token_id", "bos_token_id"))
    return next((token for token in given if token is not None), 0)


def end_tokens(model: Any) -> list[int]:
    ends = setting(model, "eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or ())


@dataclass(frozen=True)
class ContextLimits:
    capacity: int
    chunk: int
    ring: int | None = None  # The rows of a sliding layer, if it has fewer than the capacity.

    @classmethod
    def of(
        cls, subject: Subject, capacity: int = _CAPACITY, chunk: int = _CHUNK
    ) -> "ContextLimits":
        capacity = subject.sizes.positions(known_positions(subject.model), capacity)
        if (subject.sizes.chunk or 0) > capacity:
            raise InputError(f"a chunk cannot be longer than the capacity of {capacity}")
        limits = cls(capacity, subject.sizes.chunk or min(chunk, capacity))
        if (subject.sizes.logits or 0) > limits.chunk:
            raise InputError(f"a call has at most {limits.chunk} tokens, so raise --chunk too")
        for limit in _longrope_limits(subject.model):
            reason = "its rotary embedding (longrope) changes for all positions at once"
            limits = limits.up_to(limit, reason, subject)
        return limits

    def up_to(self, limit: int, reason: str, subject: Subject) -> "ContextLimits":
        """For a model that cannot be exported rightly past some position."""
        if self.capacity <= limit:
            return self
        if subject.sizes.capacity:
            raise InputError(f"past {limit} positions, {reason}. Pass --capacity {limit} or less.")
        warn(f"The capacity is {limit}, since past that, {reason}.")
        return ContextLimits(limit, min(self.chunk, limit))

    @property
    def example(self) -> int:
        """A number of tokens to trace with."""
        return min(self.chunk, 5)

    @property
    def bounds(self) -> list[dict[int, int]]:
        return [{1: self.chunk}, {0: self.chunk}]

    def spans(self, model: Any, filled: Any) -> list[range]:
        """Over each sliding window's end and up to the capacity. A large model skips the rest."""
        weights = model.num_parameters()
        calls = int(min(max(_WALK_CALLS / weights, _LEAST_CALLS), _MOST_CALLS))
        route = Route(self.capacity, caches.windows(filled), 1, self.chunk)
        least = len(route.first_pass(_MOST_CALLS, 1))  # No window is left out.
        return route.first_pass(max(calls, least), max(int(_WALK_POSITIONS / weights), 1))

    def unbroken_spans(self, model: Any) -> list[range]:
        """For a state that cannot skip. Each is one call, in all lengths up to the chunk."""
        most = min(self.capacity, max(int(_WALK_POSITIONS / model.num_parameters()), _LEAST_RUN))
        lengths = cycle(min(n, self.chunk) for n in (3, 1, 1, self.chunk, 2, self.chunk))
        edges = takewhile(lambda edge: edge < most, accumulate(lengths, initial=0))
        return [range(*pair) for pair in pairwise([*edges, most])][:_MOST_CALLS]

    def chunks(self, length: int, start: int = 0, most: int | None = None) -> list[range]:
        edges = [*range(start, length, min(self.chunk, most or self.chunk)), length]
        return [range(*pair) for pair in pairwise(edges)]

    def calibration(self, sequences: Iterable[torch.Tensor], *rest: torch.Tensor) -> list[Tensors]:
        """The calls for texts of tokens or embeddings. Short ones are joined into longer ones."""
        joined = torch.cat(list(sequences)).split(min(self.capacity, _CALIBRATED_POSITIONS))
        return [
            tuple(step_inputs(x[None], span, *rest))
            for x in joined
            for span in self.chunks(len(x), most=_CALIBRATED_CHUNK)
        ]

    def preprocessing(self, subject: Subject, applies_rules: bool) -> dict[str, Any]:
        """For the manifest. `applies_rules` says whether the file follows the generation config."""
        ends = end_tokens(subject.model)
        generation = {"chunk": self.chunk, "end_tokens": ends, "applies_rules": applies_rules}
        return {"text": text_limits(self.capacity), "generation": generation}

    def constants(self, model: Any, head: "Head") -> dict[str, Any]:
        """What ExecuTorch's runners read."""
        found = {
            "get_max_seq_len": self.chunk,
            "get_max_context_len": self.capacity,
            "get_vocab_size": model.config.get_text_config().vocab_size,
            "get_bos_id": setting(model, "bos_token_id"),
            "get_eos_ids": end_tokens(model) or None,
            "decoder_start_token_id": setting(model, "decoder_start_token_id"),
            "get_max_logits": head.count if head.count > 1 else None,
            "use_kv_cache": True,
            "use_sdpa_with_kv_cache": False,
            "enable_dynamic_shape": self.chunk > 1,
        }
        return {name: value for name, value in found.items() if value is not None}


def _longrope_limits(model: Any) -> Iterator[int]:
    given = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for rope in (given, *(by_layer for by_layer in given.values() if isinstance(by_layer, dict))):
        if rope.get("rope_type") == "longrope":
            yield rope["original_max_position_embeddings"]


def step_inputs(x: torch.Tensor, span: range, *rest: torch.Tensor) -> list[torch.Tensor]:
    return [x[:, span.start : span.stop].clone(), torch.arange(span.start, span.stop), *rest]


@dataclass(frozen=True)
class Head:
    """What a step makes of the model's logits, for ExecuTorch's runners."""

    least_width: int = 0
    """Their sampler reads one logit for each of the tokenizer's tokens."""
    end_token: int | None = None
    """It is certain past the capacity, since they do not stop there by themselves."""
    count: int = 1
    """A call returns the logits of that many tokens, if it has them."""
    banned: torch.Tensor | None = None
    """bool[positions, vocabulary]. The last row holds for all later positions."""

    @classmethod
    def of(cls, subject: Subject) -> "Head":
        ends = end_tokens(subject.model)
        end = ends[0] if ends else getattr(subject.tokenizer, "eos_token_id", None)
        return cls(len(subject.tokenizer or ()), end, subject.sizes.logits or 1)

    def last(
        self, logits: torch.Tensor, start: torch.Tensor, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns the last tokens' logits, or those of `rows`, for a call from `start` on."""
        length, lowest = logits.shape[1], torch.finfo(logits.dtype).min
        if rows is not None:
            last = logits.index_select(1, rows)
        elif self.count == 1:
            last = logits[:, -1].unsqueeze(1)
        else:
            rows = torch.arange(torch.sym_min(length, self.count))
            last = logits.index_select(1, rows + (length - rows.shape[0]))
        if self.banned is not None:
            row = (start + (length - 1)).clamp(max=len(self.banned) - 1).view(1)
            last = last.masked_fill(self.banned.index_select(0, row), lowest)
        missing = self.least_width - logits.shape[-1]
        return F.pad(last, (0, missing), value=lowest) if missing > 0 else last


class DecoderStep(torch.nn.Module):
    """`run(model, cache, x, *rest)` on the positions from `positions[0]` on."""

    def __init__(
        self,
        model: torch.nn.Module,
        run: Callable[..., torch.Tensor],
        filled: Any,
        limits: ContextLimits,
        head: Head,
    ) -> None:
        super().__init__()
        self.model, self.run, self.capacity, self.head = model, run, limits.capacity, head
        self.caches = caches.State(filled, limits.capacity, limits.ring)
        self.rewind_guard = caches.RewindGuard.of(filled, limits.ring)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, positions, *rest = inputs
        start = self.rewind_guard(positions, x.shape[1]) if self.rewind_guard else positions[0]
        return self.step(x, start, rest)

    def step(
        self,
        x: torch.Tensor,
        start: torch.Tensor,
        rest: Sequence[torch.Tensor] = (),
        rows: torch.Tensor | None = None,
    ) -> torch.Tensor:
        end = self.head.end_token
        if end is None:
            return self.head.last(self.run(self.model, self.caches(start), x, *rest), start, rows)
        excess = (start + (x.shape[1] - self.capacity)).clamp(min=0)
        logits = self.run(self.model, self.caches(start - excess), x, *rest)
        logits = self.head.last(logits, start, rows)
        if not 0 <= end < logits.shape[-1]:
            return logits
        bonus = excess.view(1).to(logits.dtype) * _CERTAIN
        return logits + F.pad(bonus, (end, logits.shape[-1] - end - 1))


@dataclass(frozen=True)
class TrialMaker:
    """Turns eager's logits into trials of one method."""

    method: str
    head: Head
    x: torch.Tensor  # The tokens or embeddings that the file gets, for all positions.
    rest: Tensors = ()
    rings: Mapping[int, int] = field(default_factory=dict)

    def walked(
        self,
        spans: Iterable[range],
        cache: Any,
        run: Callable[[range], torch.Tensor],
        done: int = 0,
    ) -> Iterator[Trial]:
        """`run` is eager on a growing cache, as `generate` calls it."""
        for span in spans:
            caches.skip(cache, span.start - done, self.rings)
            yield self._trial(span, run(span))
            done = span.stop

    def from_logits(self, spans: Iterable[range], logits: torch.Tensor) -> Iterator[Trial]:
        """`logits` are eager's for all tokens at once."""
        return (self._trial(span, logits[:, span.start : span.stop].float()) for span in spans)

    def held_out(self, logits: torch.Tensor, first: int = 0) -> Iterator[Trial]:
        """Token by token, since the file gives the last token's logits alone."""
        spans = (range(at, at + 1) for at in range(first, self.x.shape[1]))
        for trial in self.from_logits(spans, logits):
            yield replace(trial, is_checked=False, is_measured=True, meanings=[Meaning.LOGITS])

    def _trial(self, span: range, logits: torch.Tensor) -> Trial:
        call = Call(step_inputs(self.x, span, *self.rest), self.method)
        wanted = self.head.last(logits, torch.tensor(span.start)).clone()
        return Trial(f"positions {span.start}:{span.stop}", call, [wanted])
