"""Adds `features`, `transcribe` and Whisper's `transcribe_with` to an encoder-decoder's file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from xnnconfigs.core.routine import Branch, Routine, Slot, Step, StepBlock, call, repeat
from xnnconfigs.hub.data import stand_ins
from xnnconfigs.hub.data.media import Sound
from xnnconfigs.hub.data.sounds import SHORTEST_SECONDS, Listener
from xnnconfigs.hub.decoders import decoding, generating
from xnnconfigs.hub.decoders.rules import BANNED
from xnnconfigs.hub.decoders.search import INPUTS, Halves
from xnnconfigs.hub.decoders.seq2seq import EncoderDecoder
from xnnconfigs.hub.speech import features
from xnnconfigs.hub.speech.prompt import Prompt
from xnnconfigs.hub.speech.whisper_search import NO_SPEECH, Hearing, WhisperSearch
from xnnconfigs.hub.task import Subject, trace_region, trial
from xnnconfigs.runtime.signature import Names

FEATURES = "features"
MOST_SAMPLES = 2**28
"""Over four hours at 16 kHz. The file reads them where they lie, and plans no memory for them."""
_SAMPLES = {1: MOST_SAMPLES}
_RESULTS = ["ids", "used_length"]
_DOUBT = 0.25  # How far a quantized file's probability of no speech may be from the model's.


def add_transcribe(subject: Subject, parts: EncoderDecoder, short: Halves | None) -> None:
    """With `short`, those regions take the place of the encoder and the decoder."""
    listener, plan = Listener(subject), parts.plan
    least, most = round(SHORTEST_SECONDS * listener.rate), listener.window
    extractor = features.in_the_file(listener.extractor, least, most)
    prompt = Prompt.of(subject.model) if isinstance(extractor, features.WhisperFeatures) else None
    if prompt is None:
        generating.add_generate(plan, subject, parts)
    if extractor is None:
        plan.notes.append(
            "The file has no transcribe, since the model comes with no feature extractor that a "
            "file can hold. Its generate takes the features."
        )
        return
    sound = torch.tensor(stand_ins.sounds()[0].at(listener.rate)[: most * 3 // 4])[None]
    dtype = subject.model.dtype
    plan.programs[FEATURES] = trace_region(
        lambda samples: extractor(samples).to(dtype), (sound,), [_SAMPLES], extractor=extractor
    )
    plan.linking = replace(plan.linking, exact=[FEATURES])
    source = listener.input_of(Sound(sound[0].numpy()))
    plan.trials.insert(0, trial(FEATURES, [sound], [source]))
    plan.names |= {
        FEATURES: Names(["waveform"], [listener.name]),
        "transcribe": Names(["waveform"], _RESULTS),
    }
    if prompt:
        _add_whisper(subject, parts, prompt, sound, source, short)
        return
    samples = Slot()
    heard, used = call(FEATURES, samples, outputs=1), call("used_samples", samples, outputs=1)
    generate = call("generate", *heard.outputs, outputs=1)
    routine = Routine(
        [samples], StepBlock([heard, generate, used], [*generate.outputs, *used.outputs])
    )
    plan.programs[used.region] = trace_region(
        lambda samples: features.length_of(samples).clamp(max=most), (sound,), [_SAMPLES]
    )
    plan.linking = plan.linking.joined({"transcribe": routine}, [used.region])
    plan.trials.append(
        generating.judged(trial("transcribe", [sound]), generating.judge_of(subject, parts, source))
    )


def _add_whisper(
    subject: Subject,
    parts: EncoderDecoder,
    prompt: Prompt,
    sound: Tensor,
    source: Tensor,
    short: Halves | None,
) -> None:
    model, plan, listener = subject.model, parts.plan, Listener(subject)
    hearing = Hearing(
        listener.window,
        listener.extractor.hop_length,
        decoding.setting(model, "no_speech_threshold") or NO_SPEECH,
        decoding.setting(model, "max_initial_timestamp_index"),
        short is not None,
    )
    rules = generating.rules_of(model, parts.limits.capacity)
    search = WhisperSearch(parts.limits, rules, decoding.start_token(model), prompt, hearing)
    traced, settings = partial(trace_region, search=search), search.usual_settings()
    logits, rows = parts.logits, parts.logits_bounds
    regions = {
        "usual_settings": traced(search.usual_settings),
        "hear": traced(search.hear, (sound, source, settings), [_SAMPLES, {}, {}]),
        INPUTS: traced(search.inputs),
        "write_prompt": traced(search.write_prompt, (logits, settings), [rows, {}]),
        "choose": traced(search.choose, (logits,), [rows]),
        "choose_timed": traced(search.choose_timed, (logits,), [rows]),
        "finish": traced(search.finish, (sound, settings), [_SAMPLES, {}]),
    }
    plan.programs |= regions
    samples, usual = Slot(), call("usual_settings", outputs=1)
    whole = call("transcribe_with", samples, *usual.outputs, outputs=2)
    routines = {
        "transcribe": Routine([samples], StepBlock([usual, whole], whole.outputs)),
        "transcribe_with": _routine(short or parts.halves),
    }
    plan.linking = plan.linking.joined(routines, regions)
    plan.names["transcribe_with"] = Names(["waveform", "settings"], _RESULTS)
    judge = partial(_problem, subject, search, parts.teacher(source), sound.shape[1])
    timed = [sound, torch.tensor([0, 0, 1])]
    plan.trials += [
        generating.judged(trial("transcribe", [sound]), partial(judge, False)),
        generating.judged(trial("transcribe_with", timed), partial(judge, True)),
    ]


def _routine(halves: Halves) -> Routine:
    samples, settings, goes_on = Slot(), Slot(), Slot()
    heard = call(FEATURES, samples, outputs=1)
    hear = call("hear", samples, *heard.outputs, settings, outputs=1)
    encoding, cross = halves.encode(hear.outputs[0], samples)
    first, step = halves.decode(cross), halves.decode(cross)
    prompt = call("write_prompt", *first[-1].outputs, settings, outputs=2)
    timed, plain = (call(name, *step[-1].outputs, outputs=1) for name in ("choose_timed", "choose"))
    choice = Branch(
        prompt.outputs[1],
        StepBlock([timed], timed.outputs),
        StepBlock([plain], plain.outputs),
        [goes_on],
    )
    finish = call("finish", samples, settings, outputs=2)
    loop = repeat(prompt.outputs[0], [*step, choice], goes_on)
    steps: list[Step] = [heard, hear, *encoding, *first, prompt, loop, finish]
    return Routine([samples, settings], StepBlock(steps, finish.outputs))


def _problem(
    subject: Subject,
    search: WhisperSearch,
    teacher: Callable[[Tensor], Tensor],
    count: int,
    is_timed: bool,
    outputs: Sequence[Any],
    is_lossy: bool,
) -> str:
    """Judges a transcript of one short sound by the model's scores and transformers' rules."""
    ids, tokens, model = outputs[0][0], search.tokens, subject.model
    is_lossy = is_lossy or search.hearing.has_stored_padding
    if int(outputs[1]) != count:
        return f"uses a length of {int(outputs[1])}, and the waveform has {count}"
    logits, language = teacher(ids), [tokens.language or int(ids[1])] if tokens.languages else []
    wanted = [*language, tokens.task, tokens.no_timestamps * (not is_timed)]
    prompt = [search.start_token, *filter(None, wanted)]
    if ids[: len(prompt)].tolist() != prompt:
        return f"starts with {ids[: len(prompt)].tolist()}, not with {prompt}"
    excess = float(logits[0].softmax(0)[tokens.no_speech]) - search.hearing.no_speech
    if (len(ids) == len(prompt)) != (excess > 0) and abs(excess) > (_DOUBT if is_lossy else 0.01):
        return "hears speech in silence" if excess > 0 else "takes speech for silence"
    first, places = torch.tensor([len(prompt)]), range(len(prompt), len(ids))
    scores = [search.rules(logits[at - 1], ids[:at], first) for at in places]
    if is_timed:
        # Rounding decides whether a timestamp is forced, so only the order of timestamps counts.
        rule = transformers.WhisperTimeStampLogitsProcessor(
            model.generation_config, len(prompt), not is_lossy
        )
        scores = [
            rule(ids[None, :at], row[None])[0].clamp(min=BANNED)
            for at, row in zip(places, scores, strict=True)
        ]
    chosen = ids[len(prompt) :]
    if language and not tokens.language:
        is_language = torch.isin(
            torch.arange(logits.shape[1]), torch.tensor([*tokens.languages.values()])
        )
        scores, chosen = (
            [logits[0].masked_fill(~is_language, BANNED), *scores],
            torch.cat([ids[1:2], chosen]),
        )
    return generating.choice_problem(model, scores, chosen, is_lossy)
