"""Text encoders with a head: one label for a text, for each token, or an answer's span."""

from functools import partial

from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def _planned(subject: Subject, types_first: bool, shows_pair: bool = False) -> Blueprint:
    """With `types_first`, `forward` takes the token types. Otherwise `forward_pair` does."""
    has_types = modalities.takes_token_types(subject)
    main = encoder.forward(subject, modalities.text(subject, None, has_types and types_first))
    methods = [main]
    if has_types and not types_first:
        pairs = modalities.text(subject, has_types=True)
        methods.append(encoder.Encoder("forward_pair", pairs, main.run, main.outputs))
    return encoder.blueprint_of(subject, methods, methods[-1].usage(subject, shows_pair))


def _classifier(subject: Subject) -> Blueprint:
    is_reranker = subject.model.config.num_labels == 1
    return _planned(subject, bool(subject.tokenizer) or is_reranker, is_reranker)


def _reader(subject: Subject) -> Blueprint:
    return _planned(subject, bool(subject.tokenizer), shows_pair=True)


_tagger = partial(_planned, types_first=False)

TASKS = (
    AutoTask("fill-mask", "MaskedLM", "MASKED_LM", encoder.whole_model),
    AutoTask(
        "text-classification", "SequenceClassification", "SEQUENCE_CLASSIFICATION", _classifier
    ),
    AutoTask("token-classification", "TokenClassification", "TOKEN_CLASSIFICATION", _tagger),
    AutoTask("question-answering", "QuestionAnswering", "QUESTION_ANSWERING", _reader),
)
