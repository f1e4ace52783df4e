"""Runs the sound encoders with a head, and the model that speaks."""

from typing import TypedDict

import numpy as np
import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import media
from xnnconfigs.hub.running import inputs, labels
from xnnconfigs.hub.running.labels import Label
from xnnconfigs.hub.running.model import LoadedModel


class Speech(TypedDict):
    audio: np.ndarray
    sampling_rate: int


def heard(model: LoadedModel, audio: media.Audio) -> dict[str, torch.Tensor]:
    """Returns a sound encoder's outputs."""
    method = "forward_masked" if "forward_masked" in model.manifest.methods else "forward"
    return model.run_named(method, inputs.features(model, audio))


class CtcTranscriber(LoadedModel):
    """Writes down speech with a model that gives one letter or token for each frame."""

    example = "audio=audio"

    def __call__(self, audio: media.Audio) -> str:
        ids = heard(self, audio)["logits"][0].argmax(-1)
        # A CTC tokenizer needs its blanks to tell double letters apart, and drops them itself.
        is_ctc_tokenizer = hasattr(self.tokenizer, "word_delimiter_token")
        return self.processor.batch_decode(
            [ids.tolist()], skip_special_tokens=not is_ctc_tokenizer
        )[0]


class AudioClassifier(LoadedModel):
    """Returns a sound's best labels."""

    example = "audio=audio"

    def __call__(self, audio: media.Audio, *, top_k: int | None = 5) -> list[Label]:
        return labels.best(self.manifest, heard(self, audio)["logits"][0], top_k)


class Speaker(LoadedModel):
    """Speaks a text. `speaker` is a number, for a model that has several voices."""

    example = '"Good morning."'

    def __call__(self, text: str, *, speaker: int = 0) -> Speech:
        limits = self._settings("speech")
        if not 0 <= speaker < limits["speakers"]:
            raise InputError(f"speaker must be from 0 to {limits['speakers'] - 1}, not {speaker}.")
        given = {**inputs.tokenized(self, text), "speaker": torch.tensor([speaker])}
        try:
            waveform = self.run_named("forward", given)["waveform"][0]
        except RuntimeError as error:
            raise InputError(
                f"Speaking the text takes over {limits['max_seconds']} s, the file's limit. "
                "Split it into sentences, or export with more --seconds."
            ) from error
        return Speech(audio=waveform.float().numpy(), sampling_rate=limits["sampling_rate"])
