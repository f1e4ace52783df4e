"""Encoder-decoders of speech. A second file has the form that ExecuTorch's ASR runner takes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.sounds import Listener
from xnnconfigs.hub.decoders import decoding, greedy, seq2seq
from xnnconfigs.hub.decoders.decoding import Head
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, Source
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_SHORTEST_SECONDS = 0.1
_SETTINGS = "settings = transformers.GenerationConfig.from_pretrained(folder)\n"
_LANGUAGE = """\
language = None  # It is detected. Or set its token, such as settings.lang_to_id["<|de|>"].
def prompt(cross):
    global language
    languages = list(settings.lang_to_id.values())
    language = language or languages[logits_after([{start}], cross)[languages].argmax()]
    return [{start}, language, settings.task_to_id["transcribe"]]
"""
_NO_LANGUAGE = "def prompt(cross):\n    return [{start}]\n"
_IN_PIECES = """\
ids, count = [], -(-len(audio) // {samples})  # A call hears at most {samples} samples.
for piece in torch.tensor(audio).tensor_split(count):
    source = {features}[{name!r}]
    cross = encode(source)
    ids += generate(prompt(cross){plain}, cross)"""
_BY_TIMESTAMPS = """\
if len(audio) <= {samples}:
    source = {features}["input_features"]
    cross = encode(source)
    ids = generate(prompt(cross){plain}, cross)
else:  # Each window starts at the last timestamp of the one before.
    frames, ids = {all_features}["input_features"], []
    while frames.shape[2]:
        source = torch.nn.functional.pad(frames, (0, {frames} - frames.shape[2]))
        cross, heard = encode(source), {frames}
        first = prompt(cross)
        rule = transformers.WhisperTimeStampLogitsProcessor(settings, len(first))
        new = [n for n in generate(list(first), cross, [rule])[len(first) :] if n not in {ends}]
        is_time = [n > {no_times} for n in new]
        cuts = [at for at in range(1, len(new)) if is_time[at - 1] and is_time[at]]
        if cuts and is_time[-2:] != [False, True]:
            new, heard = new[: cuts[-1]], 2 * (new[cuts[-1] - 1] - {no_times} - 1) or {frames}
        ids, frames = ids + [n for n in new if n < {no_times}], frames[:, :, heard:]"""


def planned(subject: Subject) -> Blueprint:
    listener = Listener(subject)
    examples, bounds, least = [listener.example(1)], listener.bounds, 1
    if bounds:
        examples.append(listener.example(listener.seconds))
        least = listener.example(_SHORTEST_SECONDS).shape[min(bounds)]
    source = Source(examples, partial(_sounds, listener), bounds, least, listener.honours)
    plan = seq2seq.planned(subject, source, _usage(listener))
    head = replace(Head.of(subject), count=1, banned=_banned(subject))
    plan.companions["asr"] = partial(seq2seq.planned, subject, source, plan.usage, head)
    return plan


def _sounds(listener: Listener, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("sounds")
    return data.split("sounds", stand_ins.sounds).at_most(*MOST_SAMPLES).map(listener.input_of)


def _has_languages(settings: Any) -> bool:
    return bool(getattr(settings, "is_multilingual", 0) and getattr(settings, "lang_to_id", None))


def _banned(subject: Subject) -> torch.Tensor | None:
    """The runner gives its start token and nothing else, so the file must force the prompt."""
    settings, choices = subject.model.generation_config, []
    if _has_languages(settings):
        choices += [list(settings.lang_to_id.values()), [settings.task_to_id["transcribe"]]]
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


def _usage(listener: Listener) -> str:
    subject, model = listener.subject, listener.subject.model
    settings, start = model.generation_config, decoding.start_token(model)
    no_times = getattr(settings, "no_timestamps_token_id", None)
    seconds = listener.seconds if listener.bounds else listener.fixed_seconds
    prompt = _LANGUAGE if _has_languages(settings) else _NO_LANGUAGE
    loop = (_IN_PIECES if no_times is None else _BY_TIMESTAMPS).format(
        samples=seconds * listener.rate,
        features=usage.features(subject, "piece.numpy()" if no_times is None else "audio"),
        all_features=usage.features(subject, "audio", ', truncation=False, padding="longest"'),
        name=listener.name,
        plain="" if no_times is None else f" + [{no_times}]",
        no_times=no_times,
        frames=listener.example(1).shape[-1],
        ends=decoding.end_tokens(model),
    )
    parts = _SETTINGS, prompt.format(start=start), usage.about_audio(subject), "\n", loop
    return "".join([greedy.search(subject), *parts, greedy.ANSWER])


TASK = AutoTask("speech-to-text", "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", planned)
