"""The waveforms and spectrograms that a speech model takes."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data.media import Sound
from xnnconfigs.hub.processors import feature_extractor_of
from xnnconfigs.hub.task import Subject, noise

SHORTEST_SECONDS = 0.1
_RATE, _SECONDS = 16000, 30
_FRAMES_PER_SECOND, _MEL_BINS = 100, 80


@dataclass(frozen=True)
class Listener:
    subject: Subject

    @property
    def name(self) -> str:
        name = self.subject.model.main_input_name
        if name not in ("input_values", "input_features"):
            raise InputError(f"the model takes {name}, and not tokens, images or sound")
        return name

    @property
    def extractor(self) -> Any:
        return feature_extractor_of(self.subject.processor)

    @property
    def rate(self) -> int:
        return self.extractor.sampling_rate if self.extractor else _RATE

    @property
    def seconds(self) -> int:
        return self.subject.sizes.seconds or _SECONDS

    def example(self, seconds: float) -> torch.Tensor:
        """[1, samples], [1, frames, bins], or for a model of fixed length, [1, bins, frames]."""
        model, config = self.subject.model, self.subject.model.config
        if self.extractor:
            silence = self._extracted(np.zeros(round(seconds * self.rate), np.float32))
            return noise(model, *silence.shape)
        if self.name == "input_values":
            return noise(model, 1, round(seconds * self.rate))
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return noise(model, 1, config.num_mel_bins, 2 * config.max_source_positions)
        encoder = getattr(config, "encoder_config", config)
        names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
        bins = next((getattr(encoder, n) for n in names if hasattr(encoder, n)), _MEL_BINS)
        return noise(model, 1, round(seconds * _FRAMES_PER_SECOND), bins)

    @property
    def bounds(self) -> dict[int, int]:
        """The axis of time and its greatest size, unless the model's length is fixed."""
        short, longest = self.example(0.5).shape, self.example(self.seconds).shape
        return {axis: size for axis, size in enumerate(longest) if size != short[axis]}

    @property
    def fixed_seconds(self) -> int:
        """What the feature extractor of a model of fixed length pads or cuts the sound to."""
        return getattr(self.extractor, "chunk_length", None) or _SECONDS

    @property
    def window(self) -> int:
        """The most samples that the model hears at once."""
        return (self.seconds if self.bounds else self.fixed_seconds) * self.rate

    @cached_property
    def masked_frames(self) -> set[int]:
        """How many last frames the extractor's attention mask hides, at several lengths."""
        takes_mask = "attention_mask" in inspect.signature(self.subject.model.forward).parameters
        if not (self.extractor and takes_mask and self.bounds):
            return {0}
        sounds = (np.zeros(self.rate + self.rate * step // 200, np.float32) for step in range(9))
        found = (self.extractor(x, sampling_rate=self.rate, return_tensors="pt") for x in sounds)
        return {int((each.get("attention_mask", torch.ones(1)) == 0).sum()) for each in found}

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {
            "sampling_rate": self.rate,
            "max_length": self.window,
            "is_cut": not self.bounds,  # An extractor of fixed length cuts a longer sound.
            "input": self.name,
            "masked_frames": min(self.masked_frames),
        }

    @property
    def honours(self) -> tuple[str, ...]:
        is_named = hasattr(self.extractor, "chunk_length")
        is_met = self.bounds or (is_named and self.seconds == self.fixed_seconds)
        return ("seconds",) if is_met else ()

    def input_of(self, sound: Sound) -> torch.Tensor:
        samples = sound.at(self.rate)[: self.seconds * self.rate]
        if self.extractor:
            return self._extracted(samples)
        if self.name != "input_values":
            return self.example(len(samples) / self.rate)
        return torch.tensor(samples)[None].to(self.subject.model.dtype)

    def _extracted(self, samples: np.ndarray) -> torch.Tensor:
        found = self.extractor(samples, sampling_rate=self.rate, return_tensors="pt")
        return found[self.name].to(self.subject.model.dtype).contiguous()
