"""Encoder-decoders of text, which translate or summarize."""

from functools import partial

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import decoding, greedy, seq2seq
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, Source
from xnnconfigs.hub.task import Blueprint, Subject, tokens
from xnnconfigs.hub.tasks.auto import AutoTask

_TRANSLATE = """\
source = processor(text, truncation=True, return_tensors="pt").input_ids
ids = generate([{start}], encode(source))"""


def planned(subject: Subject) -> Blueprint:
    model, capacity = subject.model, seq2seq.window_of(subject).capacity
    examples = [tokens(model, 1, length) for length in (7, capacity)]
    source = Source(examples, partial(_texts, subject, capacity), {1: capacity})
    code = greedy.search(subject) + _TRANSLATE.format(start=decoding.start_token(model))
    return seq2seq.planned(subject, source, code + greedy.ANSWER)


def _texts(subject: Subject, capacity: int, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("texts")
    lines = stand_ins.sentences(data, bool(subject.tokenizer)).at_most(*MOST_SAMPLES)
    if not subject.tokenizer:
        return lines.with_samples([], [tokens(subject.model, 1, 8, seed) for seed in range(2)])
    settings = {"truncation": True, "max_length": capacity, "return_tensors": "pt"}
    return lines.map(lambda text: subject.tokenizer(text, **settings).input_ids)


TASK = AutoTask("text-to-text", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", planned)
