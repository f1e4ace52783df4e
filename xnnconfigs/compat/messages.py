"""What the messages of torch and ExecuTorch mean. They have no other form for these facts."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum


class Topic(Enum):
    """What an upstream config's refusal is about, with the words that give it away."""

    GENERAL = r"^$|invalid dtype|mixed input dtypes|dims, got|Unsupported (in|out)put dtype"
    DTYPE = r"bf16|fp16|dtype"
    RANK = r"\brank\b(?<!for tensor of rank)|too many dims"
    DYNAMIC_SHAPE = r"(?i)dynamic (out|dim)|symbolic|SymInt"
    QUANTIZATION = r"quant"
    ARGUMENT = r""


def topic_of(reason: str) -> Topic:
    return next(topic for topic in Topic if re.search(topic.value, reason))


def last_reason(config: object, node: object) -> str:
    """Why an upstream config refused a node. Each of its modules keeps that in a `why` object."""
    for kind in type(config).__mro__:
        why = getattr(sys.modules.get(kind.__module__), "why", None)
        if why is not None and getattr(why, "node", None) is node:
            return str(why.reason)
    return ""


def unregistered_in(load_error: str) -> str | None:
    """The custom op or type that torch.export.load missed."""
    if op := re.search(r"failed to resolve (?:torch\.ops\.)?(\S+)", load_error):
        return f"the custom op {op[1]}"
    if kind := re.search(r"Deserializing (\S+) in pytree is not registered", load_error):
        return f"the type {kind[1]}"
    return None


@contextmanager
def without_false_alarms() -> Iterator[None]:
    """ExecuTorch logs an error for each method without inputs, and then lowers it rightly."""

    def is_real(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Error in get_fake_program")

    logging.root.addFilter(is_real)
    try:
        yield
    finally:
        logging.root.removeFilter(is_real)
