"""A decoder's `forward` as a routine, which skips what its cache holds and drafts ahead.

enter;  if the model must run: (each drafter;  model_inputs;  the model;  keep);  answer
"""

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram

from xnnconfigs.core.routine import Branch, Routine, Slot, StepBlock, call
from xnnconfigs.hub.decoders.context import Context
from xnnconfigs.hub.decoders.drafters.drafter import Drafter
from xnnconfigs.hub.task import trace_region

MODEL = "model"
_MOST_DRAFTS, _LEAST_DRAFTS = 7, 3
_MOST_KEPT_LOGITS = 2**20  # They are held twice, in float32.


def most_drafts(width: int) -> int:
    """For a model with that many logits for each token."""
    return _MOST_DRAFTS if width * (_MOST_DRAFTS + 1) <= _MOST_KEPT_LOGITS else _LEAST_DRAFTS


def routine(drafters: Sequence[Drafter]) -> Routine:
    ids, positions = Slot(), Slot()
    enter, inputs = call("enter", ids, positions, outputs=1), call("model_inputs", outputs=3)
    model, answer = call(MODEL, *inputs.outputs, outputs=1), call("answer", outputs=1)
    drafting = [step for drafter in drafters for step in drafter.steps()]
    run = StepBlock([*drafting, inputs, model, call("keep", *model.outputs)])
    return Routine(
        [ids, positions], StepBlock([enter, Branch(enter.outputs[0], run), answer], answer.outputs)
    )


def regions(
    context: Context, model: ExportedProgram, drafters: Sequence[Drafter]
) -> dict[str, ExportedProgram]:
    skipping = context.skipping
    count, rows = skipping.limits.example, skipping.most_rows
    call_inputs = torch.zeros(1, count, dtype=torch.long), torch.arange(count)
    logits = torch.zeros(1, min(rows, 2), skipping.width)
    found = {
        MODEL: model,
        "enter": trace_region(context.enter, call_inputs, skipping.limits.bounds, context=context),
        "model_inputs": trace_region(context.model_inputs, context=context),
        "keep": trace_region(context.keep, (logits,), [{1: rows}], context=context),
        "answer": trace_region(context.answer, context=context),
    }
    for drafter in drafters:
        found |= drafter.regions()
    return found
