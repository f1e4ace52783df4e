"""An encoder-decoder's `generate`: the source in, and the ids out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xnnconfigs.checking import difference
from xnnconfigs.checking.trial import Judge, Trial
from xnnconfigs.core.errors import warn
from xnnconfigs.core.routine import Routine, Slot, StepBlock, call, repeat
from xnnconfigs.hub.decoders import decoding
from xnnconfigs.hub.decoders.rules import BANNED, Rules
from xnnconfigs.hub.decoders.search import INPUTS, Halves, Search
from xnnconfigs.hub.decoders.seq2seq import EncoderDecoder
from xnnconfigs.hub.task import Blueprint, Model, Subject, tokens, trace_region, trial
from xnnconfigs.runtime.signature import Names

# A quantized model may choose other tokens, but they must lie this near the best on average. The
# distance to the mean score counts as 1.
_MOST_REGRET = 0.3


def add_generate(plan: Blueprint, subject: Subject, parts: EncoderDecoder) -> None:
    """Also adds `generate_after`, which takes the decoder's first tokens, as Donut needs."""
    model, limits, source = subject.model, parts.limits, parts.source.examples[0]
    rules = rules_of(model, limits.capacity, not source.is_floating_point())
    search = Search(limits, rules, decoding.start_token(model))
    read, bounds = ((source,), [parts.source.bounds]) if rules.source_ngram else ((), [])
    prompt = torch.cat([torch.tensor([[search.start_token]]), tokens(model, 1, 2)], 1)
    traced = partial(trace_region, search=search)
    regions = {
        "search_begin": traced(search.begin),
        "search_begin_after": traced(search.begin_after, (prompt,), [{1: limits.capacity}]),
        INPUTS: traced(search.inputs),
        "search_choose": traced(
            search.choose, (parts.logits, *read), [parts.logits_bounds, *bounds]
        ),
        "search_result": traced(search.result),
    }
    plan.programs |= regions
    routines = {
        "generate": _routine(parts.halves, bool(read), []),
        "generate_after": _routine(parts.halves, bool(read), [Slot()]),
    }
    plan.linking = plan.linking.joined(routines, regions)
    name = model.main_input_name
    plan.names |= {
        "generate": Names([name], ["ids"]),
        "generate_after": Names([name, "prompt"], ["ids"]),
    }
    plan.trials += [
        judged(trial("generate", [source]), judge_of(subject, parts, source)),
        judged(trial("generate_after", [source, prompt]), judge_of(subject, parts, source, prompt)),
    ]


def judge_of(
    subject: Subject, parts: EncoderDecoder, source: Tensor, prompt: Tensor | None = None
) -> Judge:
    model = subject.model
    rules = Rules.of(model, parts.limits.capacity, not source.is_floating_point())
    first = torch.tensor([decoding.start_token(model)]) if prompt is None else prompt[0]
    return partial(_problem, model, rules, parts.teacher(source), source, first)


def rules_of(model: Model, capacity: int, has_source_tokens: bool = False) -> Rules:
    """It warns if the generation config asks for more than greedy search."""
    settings = model.generation_config
    asked = {"beam search": (settings.num_beams or 1) > 1, "sampling": settings.do_sample}
    if wanted := [name for name, is_asked in asked.items() if is_asked]:
        warn(
            f"The generation config asks for {' and '.join(wanted)}, and the file searches "
            "greedily, so its answers may differ from transformers'."
        )
    return Rules.of(model, capacity, has_source_tokens)


def judged(call: Trial, judge: Judge) -> Trial:
    return replace(call, is_checked=False, judge=judge)


def _routine(halves: Halves, reads_source: bool, prompt: list[Slot]) -> Routine:
    source = Slot()
    encoding, cross = halves.encode(source)
    begin = call("search_begin_after" if prompt else "search_begin", *prompt, outputs=1)
    step = halves.decode(cross)
    choose = call("search_choose", *step[-1].outputs, *[source] * reads_source, outputs=1)
    loop = repeat(begin.outputs[0], [*step, choose], choose.outputs[0])
    result = call("search_result", outputs=1)
    return Routine([source, *prompt], StepBlock([*encoding, begin, loop, result], result.outputs))


def _problem(
    model: Model,
    rules: Rules,
    teacher: Callable[[Tensor], Tensor],
    source: Tensor,
    prompt: Tensor,
    outputs: Sequence[Any],
    is_lossy: bool,
) -> str:
    ids, first = outputs[0][0], torch.tensor([len(prompt)])
    if not ids[: len(prompt)].equal(prompt):
        return f"starts with {ids[: len(prompt)].tolist()}, not with {prompt.tolist()}"
    if len(ids) < rules.longest(first) and (len(ids) == len(prompt) or ids[-1] not in rules.ends):
        return f"stops after {len(ids)} tokens, with no end token"
    logits, places = teacher(ids), range(len(prompt), len(ids))
    scores = [rules(logits[at - 1], ids[:at], first, source[0]) for at in places]
    return choice_problem(model, scores, ids[len(prompt) :], is_lossy)


def choice_problem(model: Model, scores: Sequence[Tensor], chosen: Tensor, is_lossy: bool) -> str:
    """Judges a search by the model's own scores at each step, so that a near tie is no fault."""
    regrets = []
    for at, (row, token) in enumerate(zip(scores, chosen.tolist(), strict=True)):
        allowed, regret = row[row > BANNED], float(row.max() - row[token])
        tolerance = 2 * difference.whole_model_tolerance(model.dtype) * allowed.abs().max()
        if not row[token] > BANNED or not (is_lossy or regret <= tolerance):
            return f"chooses {token} as new token {at}, where the model chooses {int(row.argmax())}"
        regrets.append(regret / float(row.max() - allowed.mean() + 1e-9))
    is_near = sum(regrets) <= _MOST_REGRET * max(len(regrets), 4)
    return "" if is_near else "chooses tokens that the model finds unlikely"
