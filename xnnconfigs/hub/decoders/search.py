"""Greedy search for an encoder-decoder, as regions around its decoder.

begin;  while it goes on: (inputs;  the decoder;  choose);  result
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xnnconfigs.core.routine import RegionCall, Slot, Step, call
from xnnconfigs.hub.decoders.choosing import best_token
from xnnconfigs.hub.decoders.context import count_of, counter
from xnnconfigs.hub.decoders.decoding import ContextLimits
from xnnconfigs.hub.decoders.rules import Rules

INPUTS = "search_inputs"


@dataclass(frozen=True)
class Halves:
    """The names of the regions that hold the model."""

    encoder: str
    decoder: str
    count: int  # Of the tensors that pass from one to the other.
    transpose: str | None = None  # It stands between them, and takes the keys.
    cut: str | None = None  # It shortens the source, by the samples that it was made from.

    def encode(self, source: Slot, *samples: Slot) -> tuple[list[Step], list[Slot]]:
        """Returns the steps, and what they give the decoder."""
        if self.cut:
            cut = call(self.cut, source, *samples, outputs=1)
            steps, cross = replace(self, cut=None).encode(*cut.outputs)
            return [cut, *steps], cross
        encoder = call(self.encoder, source, outputs=self.count)
        cross = list(encoder.outputs)
        if not self.transpose:
            return [encoder], cross
        turned = call(self.transpose, *cross[::2], outputs=self.count // 2)
        cross[::2] = turned.outputs
        return [encoder, turned], cross

    def decode(self, cross: Sequence[Slot]) -> list[RegionCall]:
        """Returns the steps that feed the search's next tokens. The last one gives the logits."""
        inputs = call(INPUTS, outputs=2)
        return [inputs, call(self.decoder, *inputs.outputs, *cross, outputs=1)]


class Search(torch.nn.Module):
    """Each of its public methods is one region of the file."""

    def __init__(self, limits: ContextLimits, rules: Rules, start_token: int) -> None:
        super().__init__()
        self.limits, self.rules, self.start_token = limits, rules, start_token
        self.text = torch.nn.Buffer(
            torch.zeros(limits.capacity + 1, dtype=torch.long), persistent=False
        )
        self.length, self.prompt_length = counter(), counter()
        self.done = counter()  # The tokens that the decoder has been given.

    def begin(self) -> Tensor:
        """Returns whether to go on, as `choose` does."""
        return self.begin_after(torch.full((1, 1), self.start_token))

    def begin_after(self, prompt: Tensor) -> Tensor:
        length = torch.full((1,), prompt.shape[1])
        self.text.index_copy_(0, torch.arange(prompt.shape[1]), prompt[0])
        self.length.copy_(length)
        self.prompt_length.copy_(length)
        self.done.zero_()
        return length < self.rules.longest(length)

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Returns the next tokens and their position. A prompt may take several calls."""
        start, chunk = self.done.clone(), self.limits.chunk
        count = (self.length - start).clamp(max=chunk)
        self.done.add_(count)
        places = torch.arange(count_of(count, chunk)) + start if chunk > 1 else start
        return self.text.index_select(0, places)[None], start

    def choose(self, logits: Tensor, *source: Tensor) -> Tensor:
        return self._append(best_token(self._scores(logits, *source)))

    def result(self) -> Tensor:
        return self._so_far()[None].clone()

    def _so_far(self) -> Tensor:
        return self.text[: count_of(self.length, self.limits.capacity)]

    def _scores(self, logits: Tensor, *source: Tensor) -> Tensor:
        last = logits[0, -1] if self.limits.chunk > 1 else logits.flatten()
        if not self.rules:
            return last
        return self.rules(last, self._so_far(), self.prompt_length, *(ids[0] for ids in source))

    def _append(self, token: Tensor) -> Tensor:
        is_behind = self.done < self.length
        self.text.index_copy_(0, self.length, token)
        self.length.add_((~is_behind).long())
        goes_on = self.length < self.rules.longest(self.prompt_length)
        for end in self.rules.ends:
            goes_on = goes_on & (token != end)
        return is_behind | goes_on
