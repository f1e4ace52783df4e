"""Prompt lookup decoding: drafts what followed the same tokens earlier in the text."""

import torch
from torch import Tensor
from torch.export import ExportedProgram

from xnnconfigs.core.routine import Step, call
from xnnconfigs.hub.decoders.context import Context, count_of, counter
from xnnconfigs.hub.task import trace_region

_LONGEST_MATCH = 8
_FEW_DRAFTS = 3  # With the fed token they fill the four rows that a kernel takes at once.
# The length of a match from which drafts pay, in sixteenths of a token. Trust, which recent hits
# raise and misses lower, adds up to two tokens. Integers keep this work out of the delegates,
# whose calls would cost more than the arithmetic.
_TOKEN = 16
_FOR_FEW, _FOR_FEW_BEFORE_A_MODEL, _FOR_ALL = 40, 72, 128
_MOST_TRUST = 2 * _TOKEN
_PLACES = 2**32


class Lookup(torch.nn.Module):
    def __init__(self, context: Context, precedes_a_model: bool) -> None:
        super().__init__()
        self.context: Context
        object.__setattr__(self, "context", context)  # No submodule: its buffers have one name.
        self.least_match = _FOR_FEW_BEFORE_A_MODEL if precedes_a_model else _FOR_FEW
        self.trust, self.guess, self.guess_place = counter(), counter(), counter()

    def regions(self) -> dict[str, ExportedProgram]:
        return {"look_up": trace_region(self.look_up, context=self.context, lookup=self)}

    def steps(self) -> list[Step]:
        return [call("look_up")]

    def look_up(self) -> None:
        """It scores each guess, even one that it did not draft, to know when drafts pay again."""
        context = self.context
        text, fed = context.text, context.fed
        was_right = text.index_select(0, self.guess_place) == self.guess
        goal = torch.where(was_right, _MOST_TRUST, -_MOST_TRUST)
        trust = torch.where(self.guess_place > 0, (3 * self.trust + goal) // 4, self.trust)

        length, place = longest_match(text, fed)
        confidence, most = length * _TOKEN + trust, context.skipping.most_drafts
        count = torch.where(confidence >= _FOR_ALL, most, _FEW_DRAFTS)
        count = torch.where(confidence >= self.least_match, count, 0)
        end = (fed + count).minimum(context.draft_limit).maximum(fed)
        steps = torch.arange(most)
        drafts = text.index_select(0, place + steps % (fed - place))  # A match may overlap the end.
        places = steps + fed
        text.index_copy_(0, torch.where(places < end, places, len(text) - 1), drafts)
        context.end.copy_(end)
        self.guess.copy_(drafts[:1])
        self.guess_place.copy_(torch.where(length >= 2, fed, 0))
        self.trust.copy_(trust)


def longest_match(text: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how many of the last tokens stood together before, and the position after them.

    Of several matches it takes the latest. Without any, both are 0.
    """
    back, last = torch.arange(_LONGEST_MATCH), length - 1
    tail = text.index_select(0, (last - back).clamp(min=0))
    ends = (text[: count_of(length, len(text))] == tail[0]).nonzero()
    torch._check(ends.shape[0] >= 1)  # The last token matches itself, and is left out below.
    places = ends - back
    is_equal = (text[places.clamp(min=0)] == tail) & (places >= 0)
    lengths = torch.where(is_equal, _LONGEST_MATCH, back).amin(1, True)
    rank = torch.where(ends < last, lengths * _PLACES + ends + 1, 0).amax(0)
    return rank // _PLACES, rank % _PLACES
