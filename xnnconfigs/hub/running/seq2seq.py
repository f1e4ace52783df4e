"""Runs the encoder-decoders, whose files search for the answer by themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch

from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.hub.data import media
from xnnconfigs.hub.running import inputs
from xnnconfigs.hub.running.model import LoadedModel
from xnnconfigs.hub.speech.prompt import language_token


class Segment(TypedDict):
    text: str
    timestamp: tuple[float, float]  # In seconds.


class _EncoderDecoder(LoadedModel):
    def _written(self, method: str, given: Mapping[str, torch.Tensor], most: int | None) -> str:
        if most is not None and most < 0:
            raise InputError("max_new_tokens must not be negative.")
        ids, start = (
            self.run_named(method, given)["ids"][0],
            given["prompt"].shape[1] if "prompt" in given else 1,
        )
        return self.tokenizer.decode(
            ids[: None if most is None else start + most], skip_special_tokens=True
        )


class Translator(_EncoderDecoder):
    """Translates, summarizes or answers a text."""

    example = '"Translate to German: Good morning."'

    def __call__(self, text: str, *, max_new_tokens: int | None = None) -> str:
        return self._written("generate", inputs.tokenized(self, text), max_new_tokens)

    def stream(self, text: str, *, max_new_tokens: int | None = None) -> Iterator[str]:
        """Yields the answer as one piece, since the file makes it in one call."""
        yield self(text, max_new_tokens=max_new_tokens)


class Captioner(_EncoderDecoder):
    """Reads or describes a picture. A `prompt` starts the answer, as Donut's task token does."""

    example = "image=image"

    def __call__(
        self, prompt: str | None = None, *, image: media.Picture, max_new_tokens: int | None = None
    ) -> str:
        given = {"pixel_values": inputs.pixels(self, media.picture_from(image))}
        if prompt:
            given["prompt"] = inputs.tokenized(self, prompt, add_special_tokens=False)["input_ids"]
        return self._written("generate_after" if prompt else "generate", given, max_new_tokens)


@dataclass(frozen=True)
class _HeardWindow:
    ids: list[int]
    start: float  # In seconds.
    end: float


class Transcriber(_EncoderDecoder):
    """Writes down speech of any length. `language`, `task` and `timestamps` are for Whisper."""

    example = "audio=audio"

    def __call__(
        self,
        audio: media.Audio,
        *,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
    ) -> str | list[Segment]:
        windows = self._windows(audio, language, task, timestamps)
        if timestamps:
            return [segment for window in windows for segment in self._segments(window)]
        return "".join(self._texts(windows))

    def stream(
        self, audio: media.Audio, *, language: str | None = None, task: str | None = None
    ) -> Iterator[str]:
        """Yields the text of each window of sound in turn."""
        return self._texts(self._windows(audio, language, task, False))

    def _texts(self, windows: Iterator[_HeardWindow]) -> Iterator[str]:
        has_begun = False
        for window in windows:
            if text := self._text(window.ids):
                needs_space = has_begun and not self._settings("whisper") and not text[0].isspace()
                has_begun = True
                yield " " * needs_space + text

    def _text(self, ids: list[int]) -> str:
        if whisper := self._settings("whisper"):
            marks = {
                *whisper["languages"].values(),
                *whisper["tasks"].values(),
                whisper["start_token"],
            }
            ids = [
                each for each in ids if each not in marks and each < whisper["first_timestamp"] - 1
            ]
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def _windows(
        self, audio: media.Audio, language: str | None, task: str | None, timestamps: bool
    ) -> Iterator[_HeardWindow]:
        settings = self._whisper_settings(language, task, timestamps)
        sound, rate = inputs.samples(self, audio), self._settings("audio")["sampling_rate"]
        if "transcribe" not in self.manifest.methods:
            yield _HeardWindow(
                self._from_features(inputs.features(self, sound)), 0, len(sound) / rate
            )
            return
        done, method = 0, "transcribe_with" if settings else "transcribe"
        while done < len(sound):
            ids, used = self.run(method, torch.from_numpy(sound)[None, done:], *settings)
            yield _HeardWindow(ids[0].tolist(), done / rate, (done := done + int(used)) / rate)

    def _whisper_settings(
        self, language: str | None, task: str | None, timestamps: bool
    ) -> list[torch.Tensor]:
        if not (language or task or timestamps):
            return []
        if "transcribe_with" not in self.manifest.methods:
            raise InputError("This file takes no language, task or timestamps.")
        whisper = self._settings("whisper")
        if task and task not in whisper["tasks"]:
            raise InputError(unknown("task", task, whisper["tasks"]))
        spoken = language_token(language, whisper["languages"]) if language else 0
        return [torch.tensor([spoken, whisper["tasks"].get(task, 0), int(timestamps)])]

    def _from_features(self, features: Mapping[str, torch.Tensor]) -> list[int]:
        limits = self._settings("audio")
        source, mask = features[limits["input"]], features.get("attention_mask")
        if mask is not None and not limits["is_cut"] and mask.shape[1] == source.shape[1]:
            source = source[:, : int(mask.sum()) + limits["masked_frames"]]
        if "generate" in self.manifest.methods:
            return self.run_named("generate", {limits["input"]: source})["ids"][0].tolist()
        # This is the ASR runner's file, so this does that runner's work.
        (cross,) = self.run_named("encoder", {limits["input"]: source}).values()
        ids, ends = self.run("decoder_start_token_id"), self.run("get_eos_ids")
        for at in range(self.run("get_max_context_len")[0] - 1):
            (logits,) = self.run(
                "text_decoder", torch.tensor([ids[-1:]]), cross, torch.tensor([at])
            )
            ids.append(int(logits.argmax()))
            if ids[-1] in ends:
                break
        return ids

    def _segments(self, window: _HeardWindow) -> Iterator[Segment]:
        whisper, start, words = self._settings("whisper"), window.start, list[int]()
        for token in window.ids:
            if token < whisper["first_timestamp"]:
                words.append(token)
                continue
            offset = (token - whisper["first_timestamp"]) * whisper["seconds_per_timestamp"]
            time = round(window.start + offset, 2)
            if text := self._text(words):
                yield {"text": text, "timestamp": (start, time)}
            start, words = time, []
        if text := self._text(words):
            yield {"text": text, "timestamp": (start, window.end)}
