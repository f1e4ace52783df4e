"""Drafts with a smaller model that has the same vocabulary."""

from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.core.routine import Step, call, repeat
from xnnconfigs.hub.decoders.choosing import best_token
from xnnconfigs.hub.decoders.context import Context, counter
from xnnconfigs.hub.task import trace_region

REGION = "draft_model"
# It drafts nothing unless the first token is this likely, and goes on while all together are.
_LEAST_FIRST, _LEAST_TOGETHER = 0.25, 0.55
# What checking drafts costs, in steps of the model: once, and for each.
_COST_OF_ANY, _COST_OF_EACH = 0.25, 0.08
_SHORT_PROMPT = 64  # It is read with the first drafts, so that the first token does not wait.
_HOPE, _BALANCE_STEP, _PAUSE = 0.3, 0.12, 8


class DraftModel(torch.nn.Module):
    """It pauses while its drafts cost more than they save, and catches up on the text later."""

    def __init__(self, context: Context, decoder: ExportedProgram, chunk: int, cost: float) -> None:
        """`cost` is that of one of its steps, in steps of the model."""
        super().__init__()
        self.context: Context
        object.__setattr__(self, "context", context)  # No submodule: its buffers have one name.
        self.decoder, self.chunk, self.cost = decoder, chunk, cost
        self.held, self.stop = counter(), counter()  # Of its cache, and of its next run.
        self.first, self.drafted, self.runs = counter(), counter(), counter()  # Of the last try.
        self.resumes_at = counter()
        self.balance = torch.nn.Buffer(torch.zeros(1), persistent=False)
        self.chance = torch.nn.Buffer(torch.zeros(1), persistent=False)

    def regions(self) -> dict[str, ExportedProgram]:
        traced = partial(trace_region, context=self.context, drafter=self)
        logits = torch.zeros(1, 1, fx.shape(fx.results(self.decoder.graph)[-1])[2])
        return {
            "draft_begin": traced(self.begin),
            "draft_inputs": traced(self.inputs),
            REGION: self.decoder,
            "draft_choose": traced(self.choose, (logits,)),
        }

    def steps(self) -> list[Step]:
        begin, inputs = call("draft_begin", outputs=1), call("draft_inputs", outputs=2)
        model = call(REGION, *inputs.outputs, outputs=1)
        choose = call("draft_choose", *model.outputs, outputs=1)
        return [begin, repeat(begin.outputs[0], [inputs, model, choose], choose.outputs[0])]

    def begin(self) -> Tensor:
        """Returns whether to run: for drafts, or to read a prompt."""
        context = self.context
        fed, is_step = context.fed, context.draft_limit > context.fed
        accepted = (fed - 1 - self.first).clamp(min=0).minimum(self.drafted)
        cost = (
            (self.drafted > 0) * _COST_OF_ANY + self.drafted * _COST_OF_EACH + self.runs * self.cost
        )
        is_scored = is_step & (self.runs > 0)
        balance = self.balance + (accepted - cost - self.balance) * _BALANCE_STEP * is_scored
        balance = torch.where(is_step, balance, _HOPE)
        resumes_at = torch.where(is_scored & (balance < 0), fed + _PAUSE, self.resumes_at * is_step)
        wants_drafts = is_step & (context.end == fed) & (fed >= resumes_at)
        held = self.held.minimum(context.changed)
        held = torch.where(is_step, held.minimum(fed - 1), held)
        is_prompt = (fed == context.prompt_length) & (fed == context.will_hold) & ~is_step

        self.held.copy_(held)
        self.balance.copy_(balance)
        self.resumes_at.copy_(resumes_at)
        self.first.copy_(fed)
        self.drafted.zero_()
        self.runs.zero_()
        self.chance.fill_(1)
        return wants_drafts | (is_prompt & (held + _SHORT_PROMPT < fed))

    def inputs(self) -> tuple[Tensor, Tensor]:
        self.stop.copy_(self.context.end.minimum(self.held + self.chunk))
        return self.context.tokens(self.held, self.stop, self.chunk)[None], self.held.clone()

    def choose(self, logits: Tensor) -> Tensor:
        """Returns whether to run again."""
        context, scores = self.context, logits[0, 0]
        end, token = context.end, best_token(scores)
        chance = self.chance / (scores - scores.index_select(0, token)).exp().sum(0, True)
        is_behind = self.stop < end
        tries = ~is_behind & (end < context.draft_limit)
        adds = tries & ((self.drafted > 0) | (chance >= _LEAST_FIRST))

        context.text.index_copy_(
            0, end, torch.where(adds, token, context.text.index_select(0, end))
        )
        self.held.copy_(self.stop)
        self.chance.copy_(torch.where(adds, chance, self.chance))
        self.drafted.add_(adds)
        self.runs.add_(tries)
        end.add_(adds)
        return is_behind | (adds & (chance >= _LEAST_TOGETHER) & (end < context.draft_limit))
