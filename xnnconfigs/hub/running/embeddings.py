"""Runs the models that turn a text, a picture or a sound into a vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.hub.data import media
from xnnconfigs.hub.running import inputs, labels
from xnnconfigs.hub.running.labels import Label
from xnnconfigs.hub.running.model import LoadedModel
from xnnconfigs.hub.running.sounds import heard


class Embedder(LoadedModel):
    """Returns a vector for one input, and a tensor with a row for each of a list of texts.

    A sentence-transformers model pools as that library does. For any other text or sound model,
    the vector is the mean of the last hidden states, and `run_named` gives the states themselves.
    """

    example = '["What a fine day.", "It is sunny."]'
    takes_list = True

    def __call__(
        self,
        text: str | Sequence[str] | None = None,
        *,
        image: media.Picture | None = None,
        audio: media.Audio | None = None,
        prompt_name: str | None = None,
    ) -> torch.Tensor:
        given = [
            name
            for name, x in {"text": text, "image": image, "audio": audio}.items()
            if x is not None
        ]
        kind = next(name for name in ("text", "image", "audio") if self._settings(name))
        if given != [kind]:
            raise InputError(f"This model takes {kind}, and nothing else.")
        if prompt_name and prompt_name not in (
            prompts := self._settings("embedding").get("prompts", {})
        ):
            raise InputError(unknown("prompt", prompt_name, prompts))
        if image is not None:
            pixels = inputs.pixels(self, media.picture_from(image))
            return _pooled(self.run_named(self._method_for(None), {"pixel_values": pixels}), True)
        if audio is not None:
            return _pooled(heard(self, audio))
        if isinstance(text, str):
            return self._of_text(text, prompt_name)
        return (
            torch.stack([self._of_text(each, prompt_name) for each in text])
            if text
            else torch.zeros(0)
        )

    def _method_for(self, prompt_name: str | None) -> str:
        names = (f"{prompt_name}_embedding", "sentence_embedding", "forward")
        return next(name for name in names if name in self.manifest.methods)

    def _of_text(self, text: str, prompt_name: str | None) -> torch.Tensor:
        if settings := self._settings("embedding"):
            text = settings["prompts"].get(prompt_name or settings["default_prompt"], "") + text
            text = text.lower() if settings["lower_case"] else text
        return _pooled(self.run_named(self._method_for(prompt_name), inputs.tokenized(self, text)))


def _pooled(outputs: Mapping[str, torch.Tensor], trusts_the_pooler: bool = False) -> torch.Tensor:
    """A text model's pooler is trained for another task, so it makes no good embedding."""
    endings = ("embeddings", "embeds", *["pooler_output"] * trusts_the_pooler)
    if pooled := [x for name, x in outputs.items() if name.endswith(endings)]:
        return pooled[0].flatten()
    states = next(iter(outputs.values()))[0]
    return states.mean((1, 2)) if states.dim() == 3 else states.mean(0)


class TextImageMatcher(LoadedModel):
    """Ranks labels for a picture. Given texts or a picture alone, it returns their unit vectors."""

    example = '["a cat", "a dog"], image=image'
    takes_list = True

    def __call__(
        self,
        candidate_labels: str | Sequence[str] = (),
        *,
        image: media.Picture | None = None,
        hypothesis_template: str = "This is a photo of {}.",
    ) -> list[Label] | torch.Tensor:
        texts = [candidate_labels] if isinstance(candidate_labels, str) else list(candidate_labels)
        if image is None:
            if not texts:
                raise InputError("Give texts, a picture, or both.")
            return self._of_texts(texts)
        pixels = inputs.pixels(self, media.picture_from(image))
        (vector,) = self.run_named("vision_encoder", {"pixel_values": pixels})["image_embeds"]
        if not texts:
            return vector
        settings = self._settings("scores")
        products = self._of_texts([hypothesis_template.format(each) for each in texts]) @ vector
        logits = products.float() * settings["scale"] + settings["bias"]
        return labels.ranked(
            texts, logits.sigmoid() if settings["function"] == "sigmoid" else logits.softmax(0)
        )

    def _of_texts(self, texts: Sequence[str]) -> torch.Tensor:
        rows = []
        for text in texts:
            is_padded = self._settings("text")["is_padded"]
            tokens: Any = inputs.tokenized(self, text, padding="max_length" if is_padded else False)
            if "attention_mask" not in self.tokenizer.model_input_names:
                tokens["attention_mask"].fill_(1)
            rows.append(self.run_named("text_encoder", tokens)["text_embeds"])
        return torch.cat(rows)
