"""What a decoder's file remembers between calls, so that it computes only what is new.

    position   0 . . . . . . . start . . . . . fed . . . . end
    text       |  in the cache  |  of this call  |  drafts  |

A call runs the model from `start` to `end`, and keeps the logits of the last rows. If the next
call brings a drafted token, it gets the kept logits, and the model does not run.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from xnnconfigs.hub.decoders.cache import RewindGuard
from xnnconfigs.hub.decoders.decoding import ContextLimits
from xnnconfigs.hub.decoders.rules import Rules


def counter() -> Tensor:
    return torch.nn.Buffer(torch.zeros(1, dtype=torch.long), persistent=False)


def count_of(number: Tensor, most: int) -> int:
    """Reads a size from 1 to `most` from a tensor."""
    count = int(number) if not torch.compiler.is_exporting() else number.item()
    torch._check(count >= 1)
    torch._check(count <= max(most, 3))  # ExecuTorch takes a size with a lower bound to be fixed.
    return count  # type: ignore[return-value]


@dataclass(frozen=True)
class Skipping:
    """What a decoder may skip, and what it returns."""

    limits: ContextLimits
    width: int  # Of the logits.
    rows: int = 1  # The most that a call returns.
    most_drafts: int = 0
    keeps_prefix: bool = True

    @property
    def most_rows(self) -> int:
        """Of one run of the model."""
        return self.rows + self.most_drafts


class Context(torch.nn.Module):
    """Each of its public methods is one region of the file."""

    def __init__(self, skipping: Skipping, guard: RewindGuard | None, rules: Rules) -> None:
        super().__init__()
        self.skipping, self.guard, self.rules = skipping, guard, rules
        room = skipping.limits.capacity + skipping.limits.chunk + skipping.most_drafts + 1
        self.text = torch.nn.Buffer(torch.zeros(room, dtype=torch.long), persistent=False)
        self.kept = torch.nn.Buffer(
            torch.zeros(1, skipping.most_rows, skipping.width), persistent=False
        )
        self.held, self.will_hold = counter(), counter()  # The positions that the cache holds.
        self.start, self.fed, self.end = counter(), counter(), counter()
        self.changed = counter()  # The first position whose token this call has changed.
        self.draft_limit = counter()  # A drafter may raise `end` up to this.
        self.kept_start, self.kept_end = counter(), counter()
        self.first_row, self.prompt_length = counter(), counter()

    def enter(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Notes a call's tokens, and returns whether the model must run."""
        skipping, count = self.skipping, ids.shape[1]
        capacity, length = skipping.limits.capacity, torch.full((1,), count)
        given = positions[:1].clamp(max=capacity)
        fed, held = given + length, self.held
        if not skipping.keeps_prefix:
            held = torch.where(given == self.fed, held, held.minimum(given))
        is_regular = (given <= held) & (fed <= capacity)
        places = torch.arange(count) + given
        is_known = (self.text.index_select(0, places) == ids[0]) & (places < held) & is_regular
        changed = torch.where(is_known, fed, places).amin(0, True)
        first_row = fed - length.clamp(max=skipping.rows)
        is_kept = (changed == fed) & (first_row >= self.kept_start) & (fed <= self.kept_end)
        start = changed.minimum(first_row)
        # A chunk that is known must give its logits, and leaves the later positions as they are.
        spares_rest = (changed == fed) & ((length > 1) | (skipping.most_drafts == 0))
        if self.guard:
            is_kept = is_kept & self.guard.allows(fed, capacity)
            start = torch.where(self.guard.allows(start, capacity), start, given)
            start = self.guard.checked(torch.where(is_kept, fed, start), capacity)
            spares_rest = spares_rest & (start > 0)
            places = places + start * 0  # So that a call which the guard refuses writes nothing.
        # Past the capacity, a call overwrites the cache's last positions.
        overwritten = start.minimum(capacity - length).clamp(min=0)
        intact = held.minimum(torch.where(is_regular, start, overwritten))
        may_draft = is_regular & (length == 1)

        self.text.index_copy_(0, places, ids[0])
        self.will_hold.copy_(torch.where(spares_rest, held, torch.where(is_regular, fed, intact)))
        self.held.copy_(torch.where(is_kept, held, intact))  # In case that the model fails.
        self.kept_end.copy_(torch.where(is_kept, self.kept_end, 0))
        self.draft_limit.copy_(
            torch.where(may_draft, (fed + skipping.most_drafts).clamp(max=capacity), fed)
        )
        self.prompt_length.copy_(torch.where((length > 1) | (given == 0), fed, self.prompt_length))
        for buffer, value in ((self.start, start), (self.fed, fed), (self.end, fed)):
            buffer.copy_(value)
        self.changed.copy_(changed)
        self.first_row.copy_(first_row)
        return ~is_kept

    def model_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens to run, their first position, and the rows whose logits are wanted."""
        skipping = self.skipping
        if self.guard:
            self.guard.advance(self.start, self.end)
        rows = torch.arange(count_of(self.end - self.first_row, skipping.most_rows))
        ids = self.tokens(self.start, self.end, skipping.limits.chunk)
        return ids[None], self.start.clone(), rows + (self.first_row - self.start)

    def keep(self, logits: Tensor) -> None:
        self.kept.index_copy_(1, torch.arange(logits.shape[1]), logits)
        self.kept_start.copy_(self.first_row)
        self.kept_end.copy_(self.end)
        self.held.copy_(torch.where(self.end > self.fed, self.end, self.will_hold))

    def answer(self) -> Tensor:
        """Returns the logits of the call's last tokens."""
        rows, limits = self.first_row - self.kept_start, self.skipping.limits
        if self.skipping.rows > 1:
            rows = rows + torch.arange(count_of(self.fed - self.first_row, self.skipping.rows))
        logits = self.kept.index_select(1, rows)
        if not self.rules:
            return logits
        text = self.text[: count_of(self.fed, limits.capacity + limits.chunk)]
        return self.rules(logits.flatten(), text, self.prompt_length)[None, None]

    def tokens(self, start: Tensor, end: Tensor, most: int) -> Tensor:
        if most == 1:
            return self.text.index_select(0, start)
        return self.text.index_select(0, torch.arange(count_of(end - start, most)) + start)
