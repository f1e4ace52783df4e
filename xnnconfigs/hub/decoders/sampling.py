"""A decoder writes its own calibration text, the same each time."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.progress import Progress, counted
from xnnconfigs.core.split import Split, held_out, spread
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders.cache import growing_cache, logits_of
from xnnconfigs.hub.task import Subject

_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that sorts a list of names.",
    "Tell me a short story about a lighthouse.",
    "What is 17 times 23? Show your steps.",
    "How do vaccines work?",
    "Plan a weekend in Lisbon.",
    "Explain what a database index is.",
    "Write an email that asks for a day off.",
)
# Tokens times weights. At a hundred GFLOP/s, one pass over the usual amount takes 25 s.
_USUAL_WORK, _THOROUGH_WORK = 1.25e12, 3.6e12
_FEWEST_GIVEN = 16
_LEAST_TOKENS, _USUAL_TOKENS, _THOROUGH_TOKENS = 512, 2048, 4096


@dataclass(frozen=True)
class Amount:
    """How much text a model gets."""

    texts: int  # For calibration.
    held_out: int
    length: int

    @classmethod
    def for_model(cls, model: Any, capacity: int, is_thorough: bool) -> "Amount":
        """Error feedback in 4 bits estimates more numbers than smoothing, so it needs more."""
        work, most = (
            (_THOROUGH_WORK, _THOROUGH_TOKENS) if is_thorough else (_USUAL_WORK, _USUAL_TOKENS)
        )
        tokens = int(max(min(work / model.num_parameters(), most), _LEAST_TOKENS))
        length = min(64 if tokens == most else 32, capacity)
        return cls(tokens // length, 4, length)


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    if not getattr(tokenizer, "chat_template", None):
        return tokenizer(question).input_ids
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True
    ).input_ids


def texts_for(
    subject: Subject, data: CalibrationData, capacity: int, banned: tuple[int, ...] = ()
) -> Split[torch.Tensor]:
    """Returns the tokens of the user's text, or else of the model's own, in runs of one length."""
    amount = Amount.for_model(subject.model, capacity, data.wants_many)
    if not data.texts:
        amount = replace(amount, texts=1) if data.only_measures else amount
        ids = list(_sampled(subject.model, subject.tokenizer, amount, data.progress, banned))
        return Split(ids[: amount.texts], ids[amount.texts :], "the model's own text")
    data.require_tokenizer(bool(subject.tokenizer))
    found = subject.tokenizer("\n\n".join(data.texts), verbose=False).input_ids
    found = torch.tensor([token for token in found if token not in banned], dtype=torch.long)
    if len(found) < _FEWEST_GIVEN:
        raise InputError(
            f"the text has {len(found)} tokens, and must have at least {_FEWEST_GIVEN}"
        )
    length = min(amount.length, len(found) // 4)
    parts = list(found[: len(found) // length * length].split(length))
    if data.only_measures:
        return Split(parts[:1], spread(parts, 4 * amount.held_out), "your text")
    unseen = min(amount.held_out, len(held_out(len(parts))))
    seen = parts[:-unseen]
    # The user's text need not be sampled first, so there is time for more of it.
    return Split(seen[:: -(-len(seen) // (2 * amount.texts))], parts[-unseen:], "your text")


def _sampled(
    model: Any,
    tokenizer: Any,
    amount: Amount,
    progress: Progress,
    banned: tuple[int, ...] = (),
) -> torch.Tensor:
    """[texts, length]. One in four answers a question, and the others start with a random token."""
    generator = torch.Generator().manual_seed(0)
    count = amount.texts + amount.held_out
    starts = [_start(model, tokenizer, number, generator) for number in range(count)]
    ids = torch.tensor([start[:1] for start in starts])
    cache = growing_cache(model)
    quicker = "give your own text with --calibration"
    for at in counted(progress, "sampling text: token", range(1, amount.length), quicker):
        logits = logits_of(model, cache, input_ids=ids[:, -1:])[:, -1]
        logits[:, [token for token in banned if token < logits.shape[1]]] = -torch.inf
        sums = logits.softmax(-1).cumsum(-1)  # multinomial would draw a number for each logit.
        draws = torch.rand(count, 1, generator=generator) * sums[:, -1:]
        drawn = torch.searchsorted(sums, draws, right=True).clamp(max=sums.shape[1] - 1)
        for number, start in enumerate(starts):
            if at < len(start):
                drawn[number] = start[at]
        ids = torch.cat([ids, drawn], 1)
    return ids


def _start(model: Any, tokenizer: Any, number: int, generator: torch.Generator) -> list[int]:
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer and number % 4 == 3:
        prompt = chat_prompt(tokenizer, _QUESTIONS[number // 4 % len(_QUESTIONS)])
        if prompt and max(prompt) < rows:
            return prompt
    first = [token for token in tokenizer("").input_ids[:1] if token < rows] if tokenizer else []
    # Low ids are the common tokens of most vocabularies.
    return [
        *first,
        int(torch.randint(min(3, rows - 1), min(rows // 2 + 2, 8000), (), generator=generator)),
    ]
