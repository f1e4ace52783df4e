"""Encoder-decoders of text, which translate or summarize."""

from dataclasses import replace
from functools import partial

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import decoding, generating, seq2seq
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, EncoderSource
from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.running.seq2seq import Translator
from xnnconfigs.hub.task import Accepted, Blueprint, Subject, text_limits, tokens
from xnnconfigs.hub.tasks.auto import AutoTask


def planned(subject: Subject) -> Blueprint:
    model = subject.model
    capacity = modalities.text_capacity(subject, model)
    examples = [tokens(model, 1, length) for length in (7, capacity)]
    parts = seq2seq.build(
        subject, EncoderSource(examples, partial(_texts, subject, capacity), {1: capacity})
    )
    plan = parts.plan
    generating.add_generate(plan, subject, parts)
    return replace(plan, most_tokens=capacity, preprocessing={"text": text_limits(capacity)})


def _texts(subject: Subject, capacity: int, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("texts")
    lines = stand_ins.sentences(data, bool(subject.tokenizer)).at_most(*MOST_SAMPLES)
    if not subject.tokenizer:
        return lines.with_samples([], [tokens(subject.model, 1, 8, seed) for seed in range(2)])
    settings = {"truncation": True, "max_length": capacity, "return_tensors": "pt"}
    return lines.map(lambda text: subject.tokenizer(text, **settings).input_ids)


TASK = AutoTask(
    "text-to-text",
    "Seq2SeqLM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    planned,
    Translator,
    lambda subject: Accepted(decoding.HONOURS, ["texts"]),
)
