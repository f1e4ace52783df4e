"""The calls that check a language model's file. They feed it as apps do."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from xnnconfigs.checking.trial import Trial
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders.causal import CausalDecoder
from xnnconfigs.hub.decoders.decoding import ContextLimits, Head, TrialMaker
from xnnconfigs.hub.task import Model, Subject, tokens

_PHRASE, _GUESSED = 8, 2
_MOST_FULL_WORK, _MOST_FULL_CALLS = 2e10, 40  # The first is positions times weights.


def trials(subject: Subject, decoder: CausalDecoder, head: Head) -> Iterator[Trial]:
    yield from _walk(subject.model, decoder, head)
    yield from _chat(subject, decoder, head)


def _walk(model: Model, decoder: CausalDecoder, head: Head) -> Iterator[Trial]:
    """Over each sliding window's end, and up to the capacity. A large model skips positions."""
    form, ids = decoder.traced.form, tokens(model, 1, decoder.traced.form.limits.capacity)
    reference = TrialMaker("forward", head, ids, rings=form.rings)
    if caches.is_recurrent(form.filled):  # With a cache, some of those read only single tokens.
        spans = form.limits.unbroken_spans(model)
        return reference.from_logits(spans, model(ids[:, : spans[-1].stop], use_cache=False).logits)
    cache, eager = form.reference_cache(model), decoder.traced.convention.on_a_growing_cache
    spans = form.limits.spans(model, form.filled)
    return reference.walked(
        _without_early_steps(spans, form.limits) if decoder.has_drafts else spans,
        cache,
        lambda span: eager(model, cache, ids[:, span.start : span.stop]),
    )


def _without_early_steps(spans: list[range], limits: ContextLimits) -> list[range]:
    """A single token before the first gap would write its drafts where the reference has zeros."""
    gaps = [at for at in range(1, len(spans)) if spans[at].start != spans[at - 1].stop]
    if not gaps:
        return spans
    joined = limits.chunks(max(min(spans[gaps[0] - 1].stop, spans[gaps[0]].start - 1), 2))
    return [*(span for span in joined if len(span) > 1), *spans[gaps[0] :]]


def _chat(subject: Subject, decoder: CausalDecoder, head: Head) -> Iterator[Trial]:
    model, form = subject.model, decoder.traced.form
    limits, capacity = form.limits, form.limits.capacity

    def fed(label: str, text: torch.Tensor, spans: list[range]) -> Iterator[Trial]:
        logits = model(text[None], use_cache=False).logits
        for each in TrialMaker("forward", head, text[None]).from_logits(spans, logits):
            yield replace(each, label=f"{label}, at {each.label}")

    def one_by_one(text: torch.Tensor, count: int) -> list[range]:
        return limits.chunks(len(text), len(text) - count, most=1)

    phrase, others = tokens(model, 1, _PHRASE + 4, seed=1)[0].split([_PHRASE, 4])
    phrase = phrase[: max(min(_PHRASE, (capacity - 8) // 2), 1)]
    text = torch.cat([phrase, phrase[:-1]])[: capacity - 4]
    steps = min(2, len(text) - 1)
    spans = [*limits.chunks(len(text) - steps), *one_by_one(text, steps)]
    yield from fed("a phrase that repeats, so drafts are accepted", text, spans)
    text = torch.cat([text, others[:1]])
    yield from fed("another token than the draft", text, one_by_one(text, 1))
    if (
        isinstance(draft := subject.shortcuts.draft, Subject)
        and len(text) + _GUESSED + 3 <= capacity
    ):
        for _ in range(_GUESSED):
            scores = draft.model(text[None], use_cache=False).logits[0, -1]
            text = torch.cat(
                [text, scores[: model.get_input_embeddings().num_embeddings].argmax(0, True)]
            )
        yield from fed("the draft model's tokens", text, one_by_one(text, _GUESSED))
    text = torch.cat([text, others[1:3]])
    yield from fed("a second turn", text, limits.chunks(len(text)))
    text = torch.cat([text[:-2], others[3:]])
    can_edit = caches.goes_back(form.filled)
    yield from fed("an edit", text, one_by_one(text, 1) if can_edit else limits.chunks(len(text)))
    is_quick = capacity * model.num_parameters() <= _MOST_FULL_WORK
    if (
        is_quick
        and capacity <= _MOST_FULL_CALLS * limits.chunk
        and capacity * head.least_width < 2**26
    ):
        text = phrase.repeat(capacity)[:capacity]
        yield from fed("a full context", text, [*limits.chunks(capacity - 3), *one_by_one(text, 3)])
