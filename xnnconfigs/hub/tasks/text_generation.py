"""Causal language models, in the form that ExecuTorch's LLM runner takes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import decoding, sampling
from xnnconfigs.hub.decoders.calling import CallConvention, Decoder, TracedDecoder
from xnnconfigs.hub.decoders.decoding import ContextLimits, Head, TrialMaker
from xnnconfigs.hub.decoders.forms import PROBED, differs
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Model, Question, Run, Subject, tokens, trial
from xnnconfigs.hub.tasks.auto import AutoTask
from xnnconfigs.runtime.calls import Call

_QUESTION, _OPENING, _ANSWER_TOKENS = "What is the capital of France?", "The sun rises in", 24
_by_cache = CallConvention()
_CALIBRATION_WORK, _LEAST_CALLS = 1.5e11, 256  # The first is calls times weights.
_RUNNER = f"""\
import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner = TextLLMRunner(path, folder{usage.WEIGHTS})"""
_CHAT = """\
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)"""
_GENERATE = """\
pieces = []
settings = GenerationConfig(echo=False, max_new_tokens=64, temperature=0.0)
runner.generate(prompt, settings, pieces.append)
answer = "".join(pieces)"""


def planned(subject: Subject) -> Blueprint:
    model, head = subject.model, Head.of(subject)
    filled = _filled_cache(model)
    limits = _within_masked_windows(subject, ContextLimits.of(subject), filled)
    other = tokens(model, 1, PROBED, seed=1)
    logits = model(other, use_cache=False).logits
    found = Decoder(subject, filled, limits, head).trace(other, logits)
    limits = found.form.limits
    again = TrialMaker("forward", head, other).from_logits(limits.chunks(PROBED), logits)
    return Blueprint(
        {"forward": found.program},
        [*_walk(model, found, head), *again],
        _usage(subject.tokenizer),
        decoding.HONOURS,
        limits.constants(model, head),
        partial(_real_inputs, subject, limits, head),
        most_tokens=limits.capacity,
        answer=partial(_answer, subject, limits) if subject.tokenizer else None,
        question=_question(subject, limits) if subject.tokenizer else None,
        notes=list(found.form.notes),
    )


def _walk(model: Model, found: TracedDecoder, head: Head) -> Iterator[Trial]:
    form, ids = found.form, tokens(model, 1, found.form.limits.capacity)
    reference = TrialMaker("forward", head, ids, rings=form.rings)
    if caches.is_recurrent(form.filled):  # With a cache, some of those read only single tokens.
        spans = form.limits.unbroken_spans(model)
        return reference.from_logits(spans, model(ids[:, : spans[-1].stop], use_cache=False).logits)
    cache, eager = form.reference_cache(model), found.convention.on_a_growing_cache
    return reference.walked(
        form.limits.spans(model, form.filled),
        cache,
        lambda span: eager(model, cache, ids[:, span.start : span.stop]),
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


def _real_inputs(
    subject: Subject,
    limits: ContextLimits,
    head: Head,
    data: CalibrationData,
) -> Split[Trial]:
    data.require("texts")
    texts = sampling.texts_for(subject, data, limits.capacity)
    logits = subject.model(torch.stack(texts.held_out), use_cache=False).logits
    held_out = [
        step
        for ids, each in zip(texts.held_out, logits, strict=True)
        for step in TrialMaker("forward", head, ids[None]).held_out(each[None])
    ]
    calls = limits.calibration(texts.calibration)
    if not data.wants_many:  # With a chunk of 1, each token reads all the weights.
        calls = calls[: max(int(_CALIBRATION_WORK / subject.model.num_parameters()), _LEAST_CALLS)]
    return texts.with_samples([trial("forward", call) for call in calls], held_out)


def _question(subject: Subject, limits: ContextLimits) -> Question | None:
    """None if the file is too small for it."""
    tokenizer, prompt = subject.tokenizer, _bos(subject.tokenizer) + _OPENING
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": _QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt).input_ids
    room = min(limits.capacity - len(ids) - 1, _ANSWER_TOKENS)
    if room < 1 or len(tokenizer) > subject.model.get_input_embeddings().num_embeddings:
        return None
    text = _QUESTION if tokenizer.chat_template else _OPENING
    return Question(text, prompt, room, tuple(tokenizer.all_special_tokens))


def _answer(subject: Subject, limits: ContextLimits, run: Run) -> str:
    tokenizer, ends = subject.tokenizer, decoding.end_tokens(subject.model)
    question = _QUESTION if tokenizer.chat_template else _OPENING
    prompt = sampling.chat_prompt(tokenizer, question)[-limits.capacity // 2 :]
    if not prompt or max(prompt) >= subject.model.get_input_embeddings().num_embeddings:
        return ""
    ids, done = list(prompt), 0
    while len(ids) < min(len(prompt) + _ANSWER_TOKENS, limits.capacity):
        for span in limits.chunks(len(ids), done):
            (logits,) = run(Call(decoding.step_inputs(torch.tensor([ids]), span)))
        if (token := int(logits[0, -1].argmax())) in ends:
            break
        done = len(ids)
        ids.append(token)
    answer = tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
    return f"asked {question!r}, the file says {answer!r}"


def _bos(tokenizer: Any) -> str:
    """As text, since a runner that gets tokenizer.json alone may guess its id wrongly."""
    bos = getattr(tokenizer, "bos_token_id", None)
    return tokenizer.bos_token if bos is not None and tokenizer("a").input_ids[:1] == [bos] else ""


def _usage(tokenizer: Any) -> str:
    has_template = getattr(tokenizer, "chat_template", None)
    prompt = _CHAT if has_template else f"prompt = {_bos(tokenizer) + 'Once upon a time'!r}"
    return "\n".join([_RUNNER, prompt, _GENERATE])


class TextGeneration(AutoTask):
    def loader(self, config: Any) -> str:
        """An image-text model can write without its pictures."""
        is_known = config.model_type in self.classes or not hasattr(config, "vision_config")
        return super().loader(config) if is_known else "AutoModelForImageTextToText"


TASK = TextGeneration("text-generation", "CausalLM", "CAUSAL_LM", planned)
