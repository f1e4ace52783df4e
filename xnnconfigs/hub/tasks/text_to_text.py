"""Encoder-decoders of text, which translate or summarize."""

from functools import partial

from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.stand_ins import SampleTexts
from xnnconfigs.hub.decoders import decoding, greedy, seq2seq
from xnnconfigs.hub.decoders.seq2seq import Items, Source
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


def _texts(subject: Subject, capacity: int, data: CalibrationData) -> Items:
    data.require("texts")
    lines = SampleTexts.of(data, bool(subject.tokenizer))
    if not subject.tokenizer:
        made_up = partial(tokens, subject.model, 1, 8)
        return Items(lines.source, [], [0, 1], made_up, is_synthetic=True)
    settings = {"truncation": True, "max_length": capacity, "return_tensors": "pt"}
    return Items(
        lines.source,
        lines.seen,
        lines.unseen,
        lambda text: subject.tokenizer(text, **settings).input_ids,
        has_calibrated=data.has_one("texts"),
    )


TASK = AutoTask("text-to-text", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", planned)
