"""Encoder-decoders of speech. A second file has the form that ExecuTorch's ASR runner takes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.sounds import SHORTEST_SECONDS, Listener
from xnnconfigs.hub.decoders import decoding, seq2seq
from xnnconfigs.hub.decoders.decoding import Head
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, EncoderSource
from xnnconfigs.hub.running.seq2seq import Transcriber
from xnnconfigs.hub.speech import short_audio, transcribing
from xnnconfigs.hub.speech.prompt import Prompt
from xnnconfigs.hub.task import Accepted, Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_HINT = "For speech much shorter than 30 s, --short-audio makes transcribe several times as fast."


def planned(subject: Subject) -> Blueprint:
    listener = Listener(subject)
    examples, bounds, least = [listener.example(1)], listener.bounds, 1
    if bounds:
        examples.append(listener.example(listener.seconds))
        least = listener.example(SHORTEST_SECONDS).shape[min(bounds)]
    samples = partial(_sounds, listener)
    source = EncoderSource(
        examples, samples, bounds, least, listener.honours, min(listener.masked_frames)
    )
    parts = seq2seq.build(subject, source)
    plan, short = parts.plan, None
    if short_audio.applies_to(subject):
        plan.honours = (*plan.honours, "short_audio")
        if subject.shortcuts.short_audio:
            short = short_audio.add_regions(subject, parts)
        else:
            plan.notes.append(_HINT)
    transcribing.add_transcribe(subject, parts, short)
    described = {"audio": listener.preprocessing | {"is_cut": False}}
    if prompt := Prompt.of(subject.model):
        described["whisper"] = _whisper_tokens(subject, prompt)
    head = replace(Head.of(subject), count=1, banned=_banned(subject))

    def for_the_asr_runner() -> Blueprint:
        return replace(seq2seq.build(subject, source, head).plan, preprocessing=described)

    return replace(
        plan, reads_text=False, preprocessing=described, companions={"asr": for_the_asr_runner}
    )


def _accepted(subject: Subject) -> Accepted:
    shortens = ["short_audio"] * short_audio.applies_to(subject)
    return Accepted((*decoding.HONOURS, *Listener(subject).honours, *shortens), ["sounds"])


def _whisper_tokens(subject: Subject, prompt: Prompt) -> dict[str, Any]:
    listener = Listener(subject)
    seconds = 2 * getattr(listener.extractor, "hop_length", listener.rate // 100) / listener.rate
    return {
        "start_token": decoding.start_token(subject.model),
        "languages": prompt.languages,
        "tasks": prompt.tasks,
        "first_timestamp": prompt.first_timestamp,
        "seconds_per_timestamp": seconds,
    }


def _sounds(listener: Listener, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("sounds")
    return data.split("sounds", stand_ins.sounds).at_most(*MOST_SAMPLES).map(listener.input_of)


def _banned(subject: Subject) -> torch.Tensor | None:
    """The runner gives its start token and nothing else, so the file must force the prompt."""
    settings, choices = subject.model.generation_config, []
    if (prompt := Prompt.of(subject.model)) and prompt.languages:
        languages = [prompt.language] if prompt.language else list(prompt.languages.values())
        choices += [languages, [prompt.usual_task]]
    for name in ("forced_bos_token_id", "no_timestamps_token_id"):
        if (token := getattr(settings, name, None)) is not None:
            choices.append([token])
    never, not_first = settings.suppress_tokens or [], settings.begin_suppress_tokens or []
    if not (choices or never or not_first):
        return None
    vocabulary = torch.arange(subject.model.config.get_text_config().vocab_size)
    rows = [~torch.isin(vocabulary, torch.tensor(allowed)) for allowed in choices]
    rows += [torch.isin(vocabulary, torch.tensor(ids)) for ids in ([*never, *not_first], never)]
    return torch.stack(rows)


TASK = AutoTask(
    "speech-to-text", "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", planned, Transcriber, _accepted
)
