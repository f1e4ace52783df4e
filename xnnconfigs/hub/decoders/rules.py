"""The rules of a generation config, in a form that the file can hold.

They do what transformers' logits processors do, in the same order. Each costs by the tokens that
it touches, and not by the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnconfigs.core.errors import warn
from xnnconfigs.hub.decoders import decoding
from xnnconfigs.hub.task import Model

BANNED = torch.finfo(torch.float32).min
_ANY = -1
# With the value that switches each off.
_NOT_APPLIED = {
    "guidance_scale": 1,
    "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1,
    "watermarking_config": None,
    "stop_strings": None,
}


@dataclass(frozen=True)
class Rules:
    ends: Sequence[int] = ()
    biases: dict[tuple[int, ...], float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    ngram: int = 0
    source_ngram: int = 0
    bad_words: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    forced_first: Sequence[int] = ()
    forced_last: Sequence[int] = ()
    max_length: int = 0
    max_new_tokens: int = 0
    suppressed: Sequence[int] = ()
    suppressed_at_first: Sequence[int] = ()

    @classmethod
    def of(cls, model: Model, capacity: int, has_source_tokens: bool = False) -> "Rules":
        ends = decoding.end_tokens(model)
        return cls.from_config(model.generation_config, ends, capacity, has_source_tokens)

    @classmethod
    def from_config(
        cls, config: Any, ends: Sequence[int], capacity: int, has_source_tokens: bool = False
    ) -> "Rules":
        """It warns of the rules that no file applies."""

        def given(name: str) -> Any:
            return getattr(config, name, None)

        lacking = _NOT_APPLIED | ({} if has_source_tokens else {"encoder_no_repeat_ngram_size": 0})
        if names := [name for name, off in lacking.items() if given(name) not in (None, off)]:
            warn(f"The file does not apply the generation config's {' and '.join(names)}.")
        biases = given("sequence_bias") or {}
        pairs = biases.items() if isinstance(biases, dict) else biases
        longest = None if given("max_new_tokens") else given("max_length")
        return cls(
            ends=ends,
            biases={tuple(tokens): bias for tokens, bias in pairs},
            repetition_penalty=given("repetition_penalty") or 1.0,
            ngram=given("no_repeat_ngram_size") or 0,
            source_ngram=(given("encoder_no_repeat_ngram_size") or 0) * has_source_tokens,
            bad_words=[x for x in given("bad_words_ids") or () if len(x) > 1 or x[0] not in ends],
            min_length=(given("min_length") or 0) * (given("min_new_tokens") is None),
            min_new_tokens=given("min_new_tokens") or 0,
            forced_first=_listed(given("forced_bos_token_id")),
            forced_last=_listed(given("forced_eos_token_id")),
            max_length=min(longest or capacity, capacity),
            max_new_tokens=given("max_new_tokens") or 0,
            suppressed=_listed(given("suppress_tokens")),
            suppressed_at_first=_listed(given("begin_suppress_tokens")),
        )

    def __bool__(self) -> bool:
        """Whether it changes any score."""
        bans = (
            self.ngram,
            self.source_ngram,
            self.bad_words,
            self.suppressed,
            self.suppressed_at_first,
        )
        lengths = self.min_length, self.min_new_tokens, self.forced_first, self.forced_last
        return any((self.biases, self.repetition_penalty != 1, *bans, *lengths))

    def longest(self, prompt_length: Tensor) -> Tensor:
        """Returns the length at which a text ends."""
        return (prompt_length + (self.max_new_tokens or self.max_length)).clamp(max=self.max_length)

    def __call__(
        self, logits: Tensor, text: Tensor, prompt_length: Tensor, source: Tensor | None = None
    ) -> Tensor:
        """Returns the scores of the token after `text`. Each tensor is a vector."""
        if not self:
            return logits
        width, length = logits.shape[0], torch.full((1,), text.shape[0])
        # A rule that does not apply at this step names one spare score, past the last.
        scores, spare = F.pad(logits, (0, 1)), torch.full((1,), width)

        def when(applies: Tensor, tokens: Tensor | Sequence[int]) -> Tensor:
            listed = tokens if torch.is_tensor(tokens) else torch.tensor(tokens).clamp(max=width)
            return torch.where(applies, listed, spare)

        if self.biases:
            tokens = when(_continue(text, list(self.biases)), [x[-1] for x in self.biases])
            scores = scores.scatter_add(0, tokens, torch.tensor([*self.biases.values()]).float())
        if self.repetition_penalty != 1:
            seen, penalty = scores.gather(0, text), self.repetition_penalty
            changed = seen.clamp(max=0) * penalty + seen.clamp(min=0) / penalty
            scores = scores.scatter(0, text, changed)
        banned = []
        if self.ngram:
            banned.append(when(*_repeats(text, text, self.ngram)))
        if self.source_ngram and source is not None:
            banned.append(when(*_repeats(text, source, self.source_ngram)))
        if self.bad_words:
            banned.append(when(_continue(text, self.bad_words), [x[-1] for x in self.bad_words]))
        if self.ends and (self.min_length or self.min_new_tokens):
            least = prompt_length + self.min_new_tokens if self.min_new_tokens else self.min_length
            banned.append(when(length < least, self.ends))
        scores = _without(scores, banned)
        if self.forced_first:
            scores = _forced(scores, when(length == 1, self.forced_first), length == 1)
        if self.forced_last:
            is_last = length == self.longest(prompt_length) - 1
            scores = _forced(scores, when(is_last, self.forced_last), is_last)
        banned = [torch.tensor(self.suppressed).clamp(max=width)] if self.suppressed else []
        if self.suppressed_at_first:
            first = prompt_length.clamp(min=2) if self.forced_first else prompt_length
            banned.append(when(length == first, self.suppressed_at_first))
        return _without(scores, banned)[:width]


def _listed(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def _without(scores: Tensor, banned: list[Tensor]) -> Tensor:
    return scores.scatter(0, torch.cat(banned), BANNED) if banned else scores


def _forced(scores: Tensor, tokens: Tensor, applies: Tensor) -> Tensor:
    ceiling = torch.where(applies, BANNED, torch.inf)
    return scores.minimum(ceiling).scatter(0, tokens, 0.0)


def _tail(text: Tensor, count: int) -> Tensor:
    """Returns the last tokens. A text that is too short is led by ones that match nothing."""
    return F.pad(text, (count, 0), value=_ANY - 1).index_select(
        0, torch.arange(count) + text.shape[0]
    )


def _continue(text: Tensor, phrases: Sequence[Sequence[int]]) -> Tensor:
    """Says for each phrase whether the text ends with all but its last token."""
    longest = max(map(len, phrases))
    starts = torch.tensor([[_ANY] * (longest + 1 - len(x)) + list(x[:-1]) for x in phrases])
    return ((starts == _tail(text, longest)) | (starts == _ANY)).all(1)


def _repeats(text: Tensor, earlier: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Says for each token of `earlier` whether it would repeat an n-gram that ends with it."""
    places, tail = torch.arange(earlier.shape[0]), _tail(text, size)
    padded, matches = F.pad(earlier, (size, 0), value=_ANY), places >= size - 1
    for at in range(1, size):
        matches = matches & (padded.index_select(0, places + at) == tail[at])
    return matches, earlier
