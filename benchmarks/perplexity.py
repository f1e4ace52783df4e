"""A decoder's perplexity on real text, token by token. The text is Python's own documentation."""

import math
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.harness import Worker

_TOPICS = ("execmodel", "objects", "try")


def perplexity(worker: Worker, tokenizer: str, count: int) -> float:
    text = " ".join(" ".join(topics[name] for name in _TOPICS).split())
    ids = transformers.AutoTokenizer.from_pretrained(tokenizer)(text).input_ids[: count + 1]
    surprise = 0.0
    for position, token in enumerate(ids[:-1]):
        worker.time([torch.tensor([[token]]), torch.tensor([position])], seconds=0)
        logits = torch.from_numpy(worker.output).flatten()
        surprise -= logits.log_softmax(0)[ids[position + 1]].item()
    return math.exp(surprise / (len(ids) - 1))
