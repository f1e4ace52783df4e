"""Text encoders with a head: one label for a text, for each token, or an answer's span."""

from functools import partial

from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.running.texts import (
    MaskFiller,
    QuestionAnswerer,
    TextClassifier,
    TokenClassifier,
)
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_CROSS_ENCODER_MARKS = ("sentence_transformers", "sbert_ce_default_activation_function")


def _planned(subject: Subject, types_first: bool, truncates: bool = False) -> Blueprint:
    """With `types_first`, `forward` takes the token types. Otherwise `forward_pair` does."""
    has_types = modalities.takes_token_types(subject)
    text = partial(
        modalities.text,
        subject,
        truncate_at=modalities.tokenizer_limit(subject) if truncates else None,
    )
    methods = [main := encoder.forward(subject, text(has_types=has_types and types_first))]
    if has_types and not types_first:
        methods.append(
            encoder.Encoder("forward_pair", text(has_types=True), main.run, main.outputs)
        )
    return encoder.blueprint_of(subject, methods)


def _classifier(subject: Subject) -> Blueprint:
    """sentence-transformers cuts a long text for its cross-encoders, and transformers does not."""
    config = subject.model.config
    truncates = any(hasattr(config, mark) for mark in _CROSS_ENCODER_MARKS)
    return _planned(subject, bool(subject.tokenizer) or config.num_labels == 1, truncates)


def _reader(subject: Subject) -> Blueprint:
    return _planned(subject, bool(subject.tokenizer))


_tagger = partial(_planned, types_first=False, truncates=True)
TASKS = (
    AutoTask("fill-mask", "MaskedLM", "MASKED_LM", encoder.whole_model, MaskFiller),
    AutoTask(
        "text-classification",
        "SequenceClassification",
        "SEQUENCE_CLASSIFICATION",
        _classifier,
        TextClassifier,
    ),
    AutoTask(
        "token-classification",
        "TokenClassification",
        "TOKEN_CLASSIFICATION",
        _tagger,
        TokenClassifier,
    ),
    AutoTask(
        "question-answering", "QuestionAnswering", "QUESTION_ANSWERING", _reader, QuestionAnswerer
    ),
)
