"""VITS: from tokens to a sound whose length depends on the data.

`forward` draws the noise that the checkpoint names, so no call of it can be compared with eager.
`speak` is the same graph with those settings as an input, and is checked with the noise at 0.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import CheckError, InputError
from xnnconfigs.core.split import Split, spread
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.running.sounds import Speaker
from xnnconfigs.hub.task import (
    Accepted,
    Blueprint,
    Model,
    ModelCall,
    Run,
    Subject,
    Tensors,
    sharing_weights,
    text_limits,
    trace,
    trial,
)
from xnnconfigs.hub.tasks.auto import AutoTask
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.signature import Names

_CAPACITY, _SECONDS = 512, 20
_CHECKED_TOKENS = 100
_SEEN, _UNSEEN = 8, 4
_ACCEPTED = Accepted(("capacity", "seconds"), ["texts"])


class _Bounded(TorchFunctionMode):
    """Gives the number of frames its bound. The model passes it to `arange`, as a tensor."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.arange and len(args) == 1 and isinstance(args[0], torch.Tensor):
            args = (args[0].item(),)
            torch._check(args[0] >= 1)
            torch._check(args[0] <= self.most)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class _Voice:
    frames: int  # The most.
    settings: tuple[float, float, float]  # The noise of the sound and of the durations; the speed.
    has_speakers: bool

    def forward(self, model: Model, ids: torch.Tensor, *speaker: torch.Tensor) -> Tensors:
        return self._said(model, ids, self.settings, speaker)

    def speak(self, model: Model, *inputs: torch.Tensor) -> Tensors:
        ids, settings, *speaker = inputs
        return self._said(model, ids, settings.unbind(), tuple(speaker))

    def _said(self, model: Model, ids: torch.Tensor, settings: Any, speaker: Tensors) -> Tensors:
        """Masked padding keeps each text longer than the window, where attention has a branch."""
        padding = (0, (model.config.window_size or 0) + 2)
        mask = F.pad(torch.ones_like(ids), padding)
        model.noise_scale, model.noise_scale_duration, rate = settings
        given: dict[str, Any] = {"speaking_rate": rate}
        if self.has_speakers:  # The model branches on a speaker's number.
            hook = model.embed_speaker.register_forward_pre_hook(lambda *_: speaker)
            given["speaker_id"] = 0
        try:
            with _Bounded(self.frames):
                return (model(F.pad(ids, padding), mask, **given).waveform,)
        finally:
            model.noise_scale, model.noise_scale_duration, _ = self.settings
            if self.has_speakers:
                hook.remove()

    def speakers(self, number: int = 0) -> list[torch.Tensor]:
        return [torch.tensor([number])] * self.has_speakers

    def quiet_call(self, model: Model, ids: torch.Tensor) -> Trial | None:
        """Without noise. None if the sound is longer than the file's."""
        number, quiet = model.config.num_speakers - 1, sharing_weights(model)
        quiet.noise_scale = quiet.noise_scale_duration = 0.0
        wanted = quiet(ids, speaker_id=number if self.has_speakers else None)
        if wanted.spectrogram.shape[-1] > self.frames:
            return None
        settings = torch.tensor([0, 0, self.settings[2]], dtype=model.dtype)
        found = trial("speak", [ids, settings, *self.speakers(number)], [wanted.waveform])
        return replace(found, meanings=[Meaning.SIGNAL])


def planned(subject: Subject) -> Blueprint:
    model, config = subject.model, subject.model.config
    if "VitsModel" not in (kind.__name__ for kind in type(model).__mro__):
        raise InputError(f"of the models that speak, VITS is exported, not {type(model).__name__}")
    capacity, seconds = subject.sizes.capacity or _CAPACITY, subject.sizes.seconds or _SECONDS
    frames = seconds * config.sampling_rate // prod(config.upsample_rates)
    settings = model.noise_scale, model.noise_scale_duration, model.speaking_rate
    voice = _Voice(frames, settings, config.num_speakers > 1)
    texts = [_tokens(model, n) for n in (7, 1, min(capacity, _CHECKED_TOKENS))]
    trials = [found for ids in texts if (found := voice.quiet_call(model, ids))]
    if not trials:
        raise InputError(f"a single token takes longer than {seconds} s, so raise --seconds")
    ids, rest = texts[0], trials[0].call.inputs[1:]
    bounds: list[dict[int, int]] = [{1: capacity}, *[{}] * len(rest)]
    programs = {
        "forward": trace(ModelCall(model, voice.forward), (ids, *rest[1:]), bounds[:-1]),
        "speak": trace(ModelCall(model, voice.speak), (ids, *rest), bounds),
    }
    if not any(settings[:2]):
        trials += [replace(t, call=Call([t.call.inputs[0], *rest[1:]])) for t in trials]
    speech = {
        "sampling_rate": config.sampling_rate,
        "max_seconds": seconds,
        "speakers": max(config.num_speakers, 1),
    }
    limits = {
        "get_max_seq_len": capacity,
        "get_max_seconds": seconds,
        "get_sample_rate": config.sampling_rate,
    }
    return Blueprint(
        programs,
        trials,
        honours=_ACCEPTED.options,
        constants=limits,
        real_inputs=partial(_real_inputs, subject, voice, capacity),
        names={
            "forward": Names(["input_ids", "speaker"], ["waveform"]),
            "speak": Names(["input_ids", "settings", "speaker"], ["waveform"]),
        },
        preprocessing={"text": text_limits(capacity), "speech": speech},
        keeps_float=["text_encoder", "duration_predictor"],  # One more frame shifts all sound.
        answer=partial(_answer, voice, texts[1], config.sampling_rate),
    )


def _tokens(model: Model, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(count)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator)


def _answer(voice: _Voice, ids: torch.Tensor, rate: int, run: Run) -> str:
    (waveform,) = run(Call([ids, *voice.speakers()]))
    if not waveform.isfinite().all():
        raise CheckError("with the checkpoint's noise, the file's sound is not finite")
    return f"compared with the noise at 0; with it, one token gives {waveform.numel() / rate:.2f} s"


def _real_inputs(
    subject: Subject,
    voice: _Voice,
    capacity: int,
    data: CalibrationData,
) -> Split[Trial]:
    data.require("texts")
    model, tokenizer = subject.model, subject.tokenizer
    sentences = stand_ins.sentences(data, bool(tokenizer))

    def spoken(lines: list[str], most: int) -> list[Trial]:
        texts = [
            tokenizer(line, return_tensors="pt").input_ids
            if tokenizer
            else _tokens(model, len(line) // 4 + 1)
            for line in spread(lines, most)
        ]
        cut = (ids[:, : min(capacity, _CHECKED_TOKENS)] for ids in texts if ids.numel())
        return [found for ids in cut if (found := voice.quiet_call(model, ids))]

    speeches = spoken(sentences.calibration, _SEEN)
    calls = (each.call.inputs for each in speeches)
    plain = [trial("forward", [ids, *speaker]) for ids, _, *speaker in calls]
    return sentences.with_samples([*speeches, *plain], spoken(sentences.held_out, _UNSEEN))


TASK = AutoTask(
    "text-to-speech",
    "TextToWaveform",
    "TEXT_TO_WAVEFORM",
    planned,
    Speaker,
    lambda subject: _ACCEPTED,
)
