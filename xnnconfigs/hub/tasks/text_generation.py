"""Causal language models, in the form that ExecuTorch's LLM runner takes."""

from functools import partial
from typing import Any

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub import usage
from xnnconfigs.hub.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import decoding, sampling
from xnnconfigs.hub.decoders.calling import Decoder, Way, differs
from xnnconfigs.hub.decoders.decoding import Head, Reference, Window
from xnnconfigs.hub.plan import Blueprint, Progress, RealInputs, Run, Subject, tokens
from xnnconfigs.hub.runner import Question
from xnnconfigs.runtime.calls import Call

_QUESTION, _OPENING, _ANSWER_TOKENS = "What is the capital of France?", "The sun rises in", 24
_AGAIN = 6
_by_cache = Way()
_CALIBRATION_WORK, _LEAST_CALLS = 1.5e11, 256  # The first is calls times weights.


def planned(subject: Subject) -> Blueprint:
    model, head, window = subject.model, Head.of(subject), Window.of(subject)
    filled = _filled_cache(model)
    window = _within_masked_windows(subject, window.for_cache(filled), filled)
    ids = tokens(model, 1, window.capacity)
    other = tokens(model, 1, _AGAIN, seed=1)
    logits = model(other, use_cache=False).logits
    found = Decoder(model, filled, window, head).traced(other, logits)
    cache, eager = caches.growing_cache(model), found.way.on_a_growing_cache
    trials = [
        *Reference("forward", head, ids).walked(
            window.spans(model, filled),
            cache,
            lambda span: eager(model, cache, ids[:, span.start : span.stop]),
        ),
        *Reference("forward", head, other).from_logits(window.chunks(_AGAIN), logits),
    ]
    return Blueprint(
        {"forward": found.program},
        trials,
        partial(_real_inputs, subject, window, head),
        usage.chat(subject.tokenizer),
        window.constants(model),
        most_tokens=window.capacity,
        answer=partial(_answer, subject, window) if subject.tokenizer else None,
        question=_question(subject, window) if subject.tokenizer else None,
    )


def _filled_cache(model: Any) -> Any:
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


def _within_masked_windows(subject: Subject, window: Window, filled: Any) -> Window:
    """Some models leave their sliding window to a cache that drops old keys. Ours keeps them."""
    model, ids = subject.model, tokens(subject.model, 1, 3)
    for size in sorted(size for size in caches.windows(filled) if size < window.capacity):
        results = []
        for cache in (caches.growing_cache(model), caches.without_windows(model)):
            _by_cache(model, cache, ids[:, :2])
            caches.skip(cache, size - 1)
            results.append(_by_cache(model, cache, ids[:, 2:]))
        if differs(model, *results):
            reason = "the model leaves its sliding window to its cache, and does not mask it"
            return window.up_to(size, reason, subject)
    return window


def _real_inputs(
    subject: Subject,
    window: Window,
    head: Head,
    data: CalibrationData,
    is_thorough: bool,
    progress: Progress,
) -> RealInputs:
    data.require("texts")
    texts = sampling.texts_for(subject, data, window.capacity, is_thorough, progress)
    logits = subject.model(torch.stack(texts.held_out), use_cache=False).logits
    held_out = [
        trial
        for ids, each in zip(texts.held_out, logits, strict=True)
        for trial in Reference("forward", head, ids[None]).held_out(each[None])
    ]
    calls = window.calibration(texts.seen)
    if not is_thorough:  # A recurrent decoder reads all its weights for each token.
        calls = calls[: max(int(_CALIBRATION_WORK / subject.model.num_parameters()), _LEAST_CALLS)]
    return RealInputs(texts.source, {"forward": calls}, held_out)


def _question(subject: Subject, window: Window) -> Question | None:
    """None if the file is too small for it."""
    tokenizer, prompt = subject.tokenizer, _OPENING
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": _QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt).input_ids
    room = min(window.capacity - len(ids) - 1, _ANSWER_TOKENS)
    if room < 1 or len(tokenizer) > subject.model.get_input_embeddings().num_embeddings:
        return None
    adds_bos = not tokenizer.chat_template and ids[:1] == [tokenizer.bos_token_id]
    text = _QUESTION if tokenizer.chat_template else _OPENING
    return Question(text, prompt, adds_bos, room, tuple(tokenizer.all_special_tokens))


def _answer(subject: Subject, window: Window, run: Run) -> str:
    tokenizer, ends = subject.tokenizer, decoding.end_tokens(subject.model)
    question = _QUESTION if tokenizer.chat_template else _OPENING
    prompt = sampling.chat_prompt(tokenizer, question)[-window.capacity // 2 :]
    if not prompt or max(prompt) >= subject.model.get_input_embeddings().num_embeddings:
        return ""
    ids, done = list(prompt), 0
    while len(ids) < min(len(prompt) + _ANSWER_TOKENS, window.capacity):
        for span in window.chunks(len(ids), done):
            (logits,) = run(Call(decoding.step_inputs(torch.tensor([ids]), span)))
        if (token := int(logits.argmax())) in ends:
            break
        done = len(ids)
        ids.append(token)
    answer = tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
    return f"asked {question!r}, the file says {answer!r}"
