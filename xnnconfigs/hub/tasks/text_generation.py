"""Causal language models, in the form that ExecuTorch's LLM runner takes."""

from functools import partial
from typing import Any

import torch

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import causal, chat_trials, decoding, sampling
from xnnconfigs.hub.decoders.causal import CausalDecoder
from xnnconfigs.hub.decoders.decoding import ContextLimits, Head, TrialMaker
from xnnconfigs.hub.running.chat import TextGenerator
from xnnconfigs.hub.task import Accepted, Blueprint, Question, Run, Subject
from xnnconfigs.hub.tasks.auto import AutoTask
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.signature import Names

_QUESTION, _OPENING, _ANSWER_TOKENS = "What is the capital of France?", "The sun rises in", 24
_CALIBRATION_WORK, _LEAST_CALLS = 1.5e11, 256  # The first is calls times weights.
_ACCEPTED = Accepted((*decoding.HONOURS, "draft"), ["texts"])


def planned(subject: Subject) -> Blueprint:
    model, head = subject.model, Head.of(subject)
    decoder = causal.build(subject, head)
    limits = decoder.traced.form.limits
    return Blueprint(
        decoder.programs,
        list(decoder.with_rules(chat_trials.trials(subject, decoder, head))),
        honours=_ACCEPTED.options,
        constants=limits.constants(model, head),
        real_inputs=partial(_real_inputs, subject, decoder, head),
        names={"forward": Names(["input_ids", "positions"], ["logits"])},
        preprocessing=limits.preprocessing(subject, applies_rules=not subject.sizes.logits),
        most_tokens=limits.capacity,
        answer=partial(_answer, subject, limits) if subject.tokenizer else None,
        question=_question(subject, limits) if subject.tokenizer else None,
        notes=decoder.notes,
        linking=decoder.linking,
    )


def _real_inputs(
    subject: Subject,
    decoder: CausalDecoder,
    head: Head,
    data: CalibrationData,
) -> Split[Trial]:
    limits = decoder.traced.form.limits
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
    return texts.with_samples(decoder.calibration(calls), list(decoder.with_rules(held_out)))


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


class TextGeneration(AutoTask):
    def loader(self, config: Any) -> str:
        """An image-text model can write without its pictures."""
        is_known = config.model_type in self.classes or not hasattr(config, "vision_config")
        return super().loader(config) if is_known else "AutoModelForImageTextToText"


TASK = TextGeneration(
    "text-generation", "CausalLM", "CAUSAL_LM", planned, TextGenerator, lambda subject: _ACCEPTED
)
