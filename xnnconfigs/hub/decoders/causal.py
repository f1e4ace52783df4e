"""A causal language model's `forward`: one step of the model, or a routine that skips work."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.routine import Linking
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import skipping
from xnnconfigs.hub.decoders.calling import CallConvention, Decoder, TracedDecoder
from xnnconfigs.hub.decoders.context import Context, Skipping
from xnnconfigs.hub.decoders.decoding import ContextLimits, DecoderStep, Head
from xnnconfigs.hub.decoders.drafters import model as draft_model
from xnnconfigs.hub.decoders.drafters.drafter import Drafter
from xnnconfigs.hub.decoders.drafters.lookup import Lookup
from xnnconfigs.hub.decoders.forms import PROBED, CacheLayout, differs
from xnnconfigs.hub.decoders.rules import Rules
from xnnconfigs.hub.task import Model, Sizes, Subject, Tensors, tokens, trace, trace_region, trial

_by_cache = CallConvention()
_DRAFT_COST = 1.6  # A small model reads its weights more slowly than a large one.
_LEAST_CHUNK = 2  # A call checks the fed token and its drafts.


@dataclass(frozen=True)
class CausalDecoder:
    traced: TracedDecoder
    programs: dict[str, ExportedProgram]
    notes: list[str]
    linking: Linking = field(default_factory=Linking)
    rules: Rules = field(default_factory=Rules)
    has_drafts: bool = False

    def calibration(self, calls: list[Tensors]) -> list[Trial]:
        """Turns calls of `forward` into those of the regions that hold weights."""
        if not self.linking.routines:
            return [trial("forward", each) for each in calls]
        steps = [(ids, at[:1].clone(), at[-1:] - at[0]) for ids, at in calls]
        drafts = steps if draft_model.REGION in self.programs else []
        return [
            *(trial(skipping.MODEL, step) for step in steps),
            *(trial(draft_model.REGION, step[:2]) for step in drafts),
        ]

    def with_rules(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Applies the generation config to the logits that calls in this order should give."""
        text, prompt_length = torch.zeros(self.traced.form.limits.capacity, dtype=torch.long), 0
        for each in trials:
            ids, places = each.call.inputs
            text[places], end = ids[0], int(places[-1]) + 1
            prompt_length = end if len(places) > 1 or end == 1 else prompt_length
            logits = each.wanted[0]
            if self.rules:
                logits = self.rules(logits[0, 0], text[:end], torch.tensor([prompt_length]))[
                    None, None
                ]
            yield replace(each, wanted=[logits])


def build(subject: Subject, head: Head) -> CausalDecoder:
    model, wish = subject.model, subject.shortcuts.draft
    filled = _filled_cache(model)
    limits = _within_masked_windows(subject, ContextLimits.of(subject), filled)
    why_not = _obstacle_to_drafts(filled, limits, head)
    if why_not and isinstance(wish, Subject):
        raise InputError(f"--draft cannot apply, since {why_not}")
    notes = [f"The file makes no drafts, since {why_not}."] if why_not and wish != "none" else []
    ids = tokens(model, 1, PROBED, seed=1)
    logits = model(ids, use_cache=False).logits
    width = max(logits.shape[-1], head.least_width)
    drafts = 0 if why_not or wish == "none" else min(skipping.most_drafts(width), limits.chunk - 1)
    rules = Rules() if subject.sizes.logits else Rules.of(model, limits.capacity)
    decoder = Decoder(subject, filled, limits, drafts)
    if not (drafts or rules or subject.shortcuts.prefix_cache):
        found = decoder.trace(ids, logits, partial(_trace_step, head))
        return CausalDecoder(found, {"forward": found.program}, [*notes, *found.form.notes])

    drafter = _trace_draft_model(wish, subject, limits) if isinstance(wish, Subject) else None
    found = decoder.trace(ids, logits, partial(_trace_rows, head, head.count + drafts))
    limits = found.form.limits
    context = Context(
        Skipping(limits, width, head.count, drafts, subject.shortcuts.prefix_cache),
        caches.RewindGuard.of(filled, limits.ring),
        rules,
    )
    drafters: list[Drafter] = [Lookup(context, bool(drafter))] if drafts else []
    if drafter:
        cost = drafter.form.model.num_parameters() / model.num_parameters()
        drafters.append(
            draft_model.DraftModel(context, drafter.program, limits.chunk, _DRAFT_COST * cost)
        )
    programs = skipping.regions(context, found.program, drafters)
    guessing = [draft_model.REGION] if drafter else []
    linking = Linking({"forward": skipping.routine(drafters)}, list(programs), guessing)
    return CausalDecoder(found, programs, [*notes, *found.form.notes], linking, rules, bool(drafts))


def _obstacle_to_drafts(filled: Any, limits: ContextLimits, head: Head) -> str:
    if not caches.goes_back(filled):
        return "the state of this model's recurrent layers or convolutions cannot take one back"
    if head.count > 1:
        return "--logits lets the app check its own"
    return "a call takes only one token" if limits.chunk < _LEAST_CHUNK else ""


def _example(form: CacheLayout) -> Tensors:
    return tokens(form.model, 1, form.limits.example), torch.arange(form.limits.example)


def _trace_step(head: Head, form: CacheLayout) -> ExportedProgram:
    return trace(form.step(head), _example(form), form.limits.bounds)


class _Rows(DecoderStep):
    """Takes the first position and the rows to return. The context guards its state."""

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        ids, start, rows = inputs
        return self.step(ids, start[0], rows=rows if self.head.count > 1 else None)


def _trace_rows(head: Head, most_rows: int, form: CacheLayout) -> ExportedProgram:
    step = _Rows(form.model, form.run, form.filled, form.limits, replace(head, count=most_rows))
    ids, positions = _example(form)
    inputs = ids, positions[:1], positions[: min(most_rows, 2)]
    return trace(step, inputs, [form.limits.bounds[0], {}, {0: most_rows}])


def _trace_draft_model(draft: Subject, subject: Subject, limits: ContextLimits) -> TracedDecoder:
    _require_one_vocabulary(draft, subject)
    model, filled = draft.model, _filled_cache(draft.model)
    if not caches.goes_back(filled):
        raise InputError("the draft model's state cannot take a draft back, so choose another")
    try:
        own = ContextLimits.of(replace(draft, sizes=Sizes(limits.capacity, limits.chunk)))
    except InputError as error:
        raise InputError(f"the draft model cannot follow: {error}") from error
    # A model may pad its table, and so have tokens that the other one lacks.
    known = min(each.get_input_embeddings().num_embeddings for each in (model, subject.model))

    def traced(form: CacheLayout) -> ExportedProgram:
        step = form.step(Head())

        def run(ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
            return step.step(ids.clamp(max=known - 1), start[0])[..., :known]

        ids, positions = _example(form)
        return trace_region(run, (ids, positions[:1]), [own.bounds[0], {}], draft=step)

    ids = tokens(model, 1, PROBED, seed=1)
    return Decoder(draft, filled, own, None).trace(ids, model(ids, use_cache=False).logits, traced)


def _require_one_vocabulary(draft: Subject, subject: Subject) -> None:
    if draft.tokenizer and subject.tokenizer:
        is_same = draft.tokenizer.get_vocab() == subject.tokenizer.get_vocab()
    else:
        sizes = {each.model.get_input_embeddings().num_embeddings for each in (draft, subject)}
        is_same = len(sizes) == 1
    if not is_same:
        raise InputError(
            "the draft model has another vocabulary, so its tokens mean nothing to the model. "
            "Choose a smaller model of the same family."
        )


def _filled_cache(model: Model) -> Any:
    """It refuses a model that keeps some of its state in its modules."""
    filled, ids = caches.growing_cache(model), tokens(model, 1, 4)
    _by_cache(model, filled, ids[:, :3])
    caches.State(filled, 1)
    held = [x for m in model.modules() for x in vars(m).values() if isinstance(x, torch.Tensor)]
    if held:
        wanted = model(ids, use_cache=False).logits[:, -1:].float()
        _by_cache(model, caches.growing_cache(model), tokens(model, 1, 3, seed=1))
        if differs(model, _by_cache(model, filled, ids[:, 3:]), wanted):
            raise InputError("the model keeps some of its state outside transformers' cache")
    return filled


def _within_masked_windows(subject: Subject, limits: ContextLimits, filled: Any) -> ContextLimits:
    """Some models leave their sliding window to a cache that drops old keys. Ours keeps them."""
    model, ids = subject.model, tokens(subject.model, 1, 3)
    for size in sorted(size for size in caches.windows(filled) if size < limits.capacity):
        results = []
        for cache in (caches.growing_cache(model), caches.without_windows(model)):
            _by_cache(model, cache, ids[:, :2])
            caches.skip(cache, size - 1)
            results.append(_by_cache(model, cache, ids[:, 2:]))
        if differs(model, *results):
            reason = "the model leaves its sliding window to its cache, and does not mask it"
            return limits.up_to(size, reason, subject)
    return limits
