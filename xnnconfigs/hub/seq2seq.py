"""Encoder-decoders. The encoder returns cross-attention's keys and values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xnnconfigs.checking.trials import Trial
from xnnconfigs.hub import usage
from xnnconfigs.hub.calibration_data import (
    CalibrationData,
    passages,
    stand_in_sounds,
    stand_in_texts,
)
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import decoding
from xnnconfigs.hub.decoders.decoding import DecoderStep, Head, Reference, Window
from xnnconfigs.hub.plan import (
    Blueprint,
    Method,
    Progress,
    RealInputs,
    Subject,
    Tensors,
    tokens,
    traced,
)
from xnnconfigs.hub.sounds import Listener
from xnnconfigs.runtime.calls import Call

_CAPACITY, _CHUNK = 512, 64
_SEEN, _UNSEEN, _WRITTEN_TOKENS = 24, 4, 24
_SHORTEST_SECONDS = 0.1


@dataclass
class _Encoded(BaseModelOutput):
    attention_mask = None  # Some speech encoders return one, for their shorter states.


def _filled(model: Any, source: torch.Tensor) -> Any:
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    states = _Encoded(last_hidden_state=model.get_encoder()(source)[0])
    first = torch.zeros(1, 1, dtype=torch.long)
    caches.logits_of(model, cache, decoder_input_ids=first, encoder_outputs=states)
    return cache


@dataclass(frozen=True)
class _Parts:
    """The two methods, in eager."""

    width: int  # Of the encoder's states.
    is_stacked: bool  # The encoder gives one tensor, as ExecuTorch's ASR runner wants.

    def encode(self, model: Any, source: torch.Tensor) -> Tensors:
        """Tracing drops the rest of the decoder, since nothing returned depends on it."""
        cross = caches.tensors_of(_filled(model, source).cross_attention_cache)
        return (torch.cat(cross),) if self.is_stacked else cross

    def decode(self, model: Any, own: Any, ids: torch.Tensor, *cross: torch.Tensor) -> torch.Tensor:
        cross = cross[0].split(1) if self.is_stacked else cross
        unread = cross[0].new_zeros(1, cross[0].shape[2], self.width)
        cache = EncoderDecoderCache(own, caches.cache_of(cross))
        states = _Encoded(last_hidden_state=unread)
        return caches.logits_of(model, cache, decoder_input_ids=ids, encoder_outputs=states)


class _AsrStep(DecoderStep):
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        ids, cross, positions = inputs
        return super().forward(ids, positions, cross)


def planned(subject: Subject, for_asr_runner: bool = False) -> Blueprint:
    model, window = subject.model, Window.of(subject, _CAPACITY, _CHUNK)
    head = Head.of(subject) if for_asr_runner else Head()
    if model.main_input_name == "input_ids":
        sources, bounds, least = (
            [tokens(model, 1, n) for n in (7, window.capacity)],
            {1: window.capacity},
            1,
        )
    else:
        listener = Listener(subject)
        sources, bounds = [listener.example(1)], listener.bounds
        sources += [listener.example(listener.seconds)] if bounds else []
        least = listener.example(_SHORTEST_SECONDS).shape[min(bounds)] if bounds else 1
    hidden = [model.get_encoder()(source)[0] for source in sources]
    parts = _Parts(hidden[0].shape[2], for_asr_runner)
    filled, cross = _filled(model, sources[0]).self_attention_cache, parts.encode(model, sources[0])

    def ordered(inputs: Any) -> Any:
        return [inputs[0], inputs[2], inputs[1]] if for_asr_runner else list(inputs)

    ids = tokens(model, 1, window.capacity)
    step = (_AsrStep if for_asr_runner else DecoderStep)(
        model, parts.decode, filled, window.capacity, head
    )
    example = ids[:, : window.example], torch.arange(window.example), *cross
    longest = [{2: hidden[-1].shape[1]} if bounds else {} for _ in cross]
    programs = {
        "encoder": traced(Method(model, parts.encode), (sources[0],), [bounds], least),
        "text_decoder": traced(step, ordered(example), ordered([*window.bounds, *longest])),
    }

    def reordered(trials: Any) -> Iterator[Trial]:
        return (replace(t, call=Call(ordered(t.call.inputs), t.call.method)) for t in trials)

    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def run(span: range) -> torch.Tensor:
        states, new = _Encoded(last_hidden_state=hidden[0]), ids[:, span.start : span.stop]
        return caches.logits_of(model, cache, decoder_input_ids=new, encoder_outputs=states)

    walk = Reference("text_decoder", head, ids, cross)
    spans = window.spans(model, filled)
    trials = list(reordered(walk.walked(spans, cache.self_attention_cache, run)))
    for source, states in zip(sources, hidden, strict=True):
        cross, short = parts.encode(model, source), tokens(model, 1, 6, seed=1)
        logits = _logits(model, states, short)
        again = Reference("text_decoder", head, short, cross).from_logits(window.chunks(6), logits)
        label = f"an input of shape {list(source.shape)}"
        trials += [Trial(label, Call([source], "encoder"), cross), *reordered(again)]

    def real_inputs(data: CalibrationData, is_thorough: bool, progress: Progress) -> RealInputs:
        found = _real_inputs(subject, parts, window, head, data, progress)
        steps = [tuple(ordered(call)) for call in found.calibration["text_decoder"]]
        held_out = [
            next(reordered([t])) if t.call.method != "encoder" else t for t in found.held_out
        ]
        return RealInputs(found.source, found.calibration | {"text_decoder": steps}, held_out)

    code = usage.seq2seq(subject, window.capacity)
    constants = window.constants(model)
    return Blueprint(
        programs, trials, real_inputs, code, constants, False, most_tokens=window.capacity
    )


def _logits(model: Any, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    encoded = _Encoded(last_hidden_state=states)
    return model(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=False).logits


def _sources(
    subject: Subject, data: CalibrationData, capacity: int
) -> tuple[str, list[Any], list[Any], Callable[[Any], torch.Tensor]]:
    """What they are, those for calibration, those for the check, and what makes inputs of them."""
    if subject.model.main_input_name != "input_ids":
        data.require("sounds")
        seen, unseen = data.split("sounds")
        source = "your sound" if seen else "synthetic sound"
        return source, seen, unseen or stand_in_sounds()[:1], Listener(subject).input_of
    data.require("texts")
    if not subject.tokenizer:
        return "random tokens", [], [0, 1], lambda seed: tokens(subject.model, 1, 8, seed)
    seen, unseen = CalibrationData(passages(data.texts) or stand_in_texts()).split("texts")
    settings = {"truncation": True, "max_length": capacity, "return_tensors": "pt"}
    source = "your text" if data.texts else "built-in sentences"
    return source, seen, unseen, lambda text: subject.tokenizer(text, **settings).input_ids


def _real_inputs(
    subject: Subject,
    parts: _Parts,
    window: Window,
    head: Head,
    data: CalibrationData,
    progress: Progress,
) -> RealInputs:
    model = subject.model
    name, seen, unseen, input_of = _sources(subject, data, window.capacity)
    found = RealInputs(name, {"encoder": [], "text_decoder": []}, [])
    items = [*seen[:_SEEN], *unseen[:_UNSEEN]]
    for number, item in enumerate(items):
        progress(f"running the model: sample {number + 1} of {len(items)}")
        source = input_of(item)
        states, cross = model.get_encoder()(source)[0], parts.encode(model, source)
        ids = _greedy(model, states, min(_WRITTEN_TOKENS, window.capacity))
        if number < len(seen[:_SEEN]):
            found.calibration["encoder"].append((source,))
            found.calibration["text_decoder"] += window.calibration(ids, *cross)
            continue
        found.held_out.append(Trial(name, Call([source], "encoder"), cross, False, True))
        reference = Reference("text_decoder", head, ids, cross)
        found.held_out.extend(reference.held_out(_logits(model, states, ids)))
    return found


def _greedy(model: Any, states: torch.Tensor, length: int) -> torch.Tensor:
    ids, ends = [usage.start_token(model)], decoding.end_tokens(model)
    cache, encoded = EncoderDecoderCache(DynamicCache(), DynamicCache()), _Encoded(states)
    while len(ids) < length and (len(ids) == 1 or ids[-1] not in ends):
        last = torch.tensor([ids[-1:]])
        logits = caches.logits_of(model, cache, decoder_input_ids=last, encoder_outputs=encoded)
        ids.append(int(logits.argmax()))
    return torch.tensor([ids])
