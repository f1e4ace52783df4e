"""Runs the text encoders with a head. The results have the form of transformers' pipelines."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.running import inputs, labels
from xnnconfigs.hub.running.labels import Label
from xnnconfigs.hub.running.model import LoadedModel

_LONGEST_ANSWER = 15  # In tokens.


class Entity(TypedDict):
    entity: str
    score: float
    index: int
    word: str
    start: int | None
    end: int | None


class AnswerSpan(TypedDict):
    answer: str
    score: float
    start: int
    end: int


class Filling(TypedDict):
    score: float
    token: int
    token_str: str
    sequence: str


class _TextEncoder(LoadedModel):
    def _encoded(self, tokens: Any, is_pair: bool = False) -> dict[str, torch.Tensor]:
        has_own_method = is_pair and "forward_pair" in self.manifest.methods
        return self.run_named("forward_pair" if has_own_method else "forward", tokens)


class TextClassifier(_TextEncoder):
    """Labels a text, or a pair such as a query and a passage."""

    example = '"What a fine day."'

    def __call__(
        self,
        text: str | Sequence[str],
        text_pair: str | Sequence[str] | None = None,
        *,
        top_k: int | None = 1,
    ) -> list[Label] | list[list[Label]]:
        """Returns a text's best labels. For a list, it returns each text's best, or its `top_k`."""
        if isinstance(text, str) and (text_pair is None or isinstance(text_pair, str)):
            return self._labels(text, text_pair, top_k)
        count = len(text_pair or ()) if isinstance(text, str) else len(text)
        texts, pairs = (
            [x] * count if x is None or isinstance(x, str) else x for x in (text, text_pair)
        )
        if len(pairs) != count:
            raise InputError(f"There are {count} texts, and {len(pairs)} to pair them with.")
        found = [
            self._labels(str(one), pair, top_k) for one, pair in zip(texts, pairs, strict=True)
        ]
        return [each[0] for each in found] if top_k == 1 else found

    def _labels(self, text: str, pair: str | None, top_k: int | None) -> list[Label]:
        logits = self._encoded(inputs.tokenized(self, text, pair), pair is not None)["logits"]
        return labels.best(self.manifest, logits[0], top_k)


class TokenClassifier(_TextEncoder):
    """Labels each token, and leaves out those with the label "O"."""

    example = '"Ada Lovelace lived in London."'

    def __call__(self, text: str) -> list[Entity]:
        has_places = self.tokenizer.is_fast
        tokens = inputs.tokenized(
            self, text, return_special_tokens_mask=True, return_offsets_mapping=has_places
        )
        scores, classes = self._encoded(tokens)["logits"][0].float().softmax(-1).max(-1)
        found: list[Entity] = []
        for at, token in enumerate(tokens["input_ids"][0].tolist()):
            label = self.manifest.labels[classes[at]]
            if tokens["special_tokens_mask"][0, at] or label == "O":
                continue
            start, end = tokens["offset_mapping"][0, at].tolist() if has_places else (None, None)
            is_unknown = has_places and token == self.tokenizer.unk_token_id
            word = text[start:end] if is_unknown else self.tokenizer.convert_ids_to_tokens(token)
            found.append(
                Entity(
                    entity=label, score=float(scores[at]), index=at, word=word, start=start, end=end
                )
            )
        return found


class QuestionAnswerer(_TextEncoder):
    """Finds the span of a context that answers a question."""

    example = '"Where did she live?", "Ada Lovelace lived in London."'

    def __call__(self, question: str, context: str) -> AnswerSpan:
        tokens = inputs.tokenized(self, question, context, return_offsets_mapping=True)
        outputs = self._encoded(tokens, is_pair=True)
        is_outside = torch.tensor([part != 1 for part in tokens.sequence_ids()])
        if is_outside.all():
            raise InputError("The context has no tokens.")
        starts, ends = (
            outputs[name][0].float().masked_fill(is_outside, -torch.inf).softmax(0)
            for name in ("start_logits", "end_logits")
        )
        scores = starts.outer(ends).triu().tril(_LONGEST_ANSWER - 1)
        first, last = divmod(int(scores.argmax()), len(ends))
        start, end = (
            int(tokens["offset_mapping"][0, first, 0]),
            int(tokens["offset_mapping"][0, last, 1]),
        )
        return AnswerSpan(
            answer=context[start:end], score=float(scores.max()), start=start, end=end
        )


class MaskFiller(_TextEncoder):
    """Proposes tokens for the mask in a text. Several masks give one list for each."""

    example = 'f"The sky is {model.tokenizer.mask_token}."'

    def __call__(self, text: str, *, top_k: int = 5) -> list[Filling] | list[list[Filling]]:
        tokens = inputs.tokenized(self, text)
        ids = tokens["input_ids"][0].tolist()
        places = [at for at, token in enumerate(ids) if token == self.tokenizer.mask_token_id]
        if not places:
            raise InputError(f"The text holds no {self.tokenizer.mask_token} to fill.")
        chances = self._encoded(tokens)["logits"][0].float().softmax(-1)

        def filled(at: int, token: int) -> Filling:
            whole = [*ids[:at], token, *ids[at + 1 :]]
            return Filling(
                score=float(chances[at, token]),
                token=token,
                token_str=self.tokenizer.decode([token]),
                sequence=self.tokenizer.decode(whole, skip_special_tokens=len(places) == 1),
            )

        found = [[filled(at, x) for x in chances[at].topk(top_k).indices.tolist()] for at in places]
        return found[0] if len(found) == 1 else found
