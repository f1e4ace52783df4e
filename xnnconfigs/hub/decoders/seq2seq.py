"""Encoder-decoders. The encoder returns cross-attention's keys and values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from xnnconfigs import fx
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.progress import FEWER, Progress, counted
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import decoding, transposed_keys
from xnnconfigs.hub.decoders.calling import is_unbounded
from xnnconfigs.hub.decoders.decoding import ContextLimits, DecoderStep, Head, TrialMaker
from xnnconfigs.hub.decoders.search import Halves
from xnnconfigs.hub.task import (
    Blueprint,
    Model,
    ModelCall,
    Subject,
    Tensors,
    tokens,
    trace,
    trial,
)
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.signature import Names

_CAPACITY, _CHUNK = 512, 64
MOST_SAMPLES = 24, 4  # For calibration, and held out.
_WRITTEN_TOKENS = 24


@dataclass(frozen=True)
class EncoderSource:
    """What the encoder takes."""

    examples: list[torch.Tensor]  # The first is traced, and the last is the longest.
    samples: Callable[[CalibrationData], Split[torch.Tensor]]
    bounds: dict[int, int] = field(default_factory=dict)
    least: int = 1
    honours: tuple[str, ...] = ()
    masked: int = 0
    """How many last frames the processor's attention mask always hides."""


@dataclass(frozen=True)
class EncoderDecoder:
    """The traced halves of a model, for the methods that call both."""

    plan: Blueprint
    model: Model
    source: EncoderSource
    limits: ContextLimits
    halves: Halves
    logits: torch.Tensor  # An example of the decoder's.
    logits_bounds: dict[int, int]

    def teacher(self, source: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns what gives the model's logits after each of the decoder's tokens."""

        def logits(ids: torch.Tensor) -> torch.Tensor:
            states = _states(self.model, source, self.source.masked)
            return logits_after(self.model, states, ids[None])[0].float()

        return logits


def window_of(subject: Subject) -> ContextLimits:
    return ContextLimits.of(subject, _CAPACITY, _CHUNK)


@dataclass
class _Encoded(BaseModelOutput):
    attention_mask = None  # Some speech encoders return one, for their shorter states.


def _states(model: Model, source: torch.Tensor, masked: int) -> torch.Tensor:
    return model.get_encoder()(source[:, :-masked] if masked else source)[0]


def filled_cache(model: Model, hidden: torch.Tensor) -> Any:
    """Returns the decoder's cache after one token, for the encoder's `hidden` states."""
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    states = _Encoded(last_hidden_state=hidden)
    first = torch.zeros(1, 1, dtype=torch.long)
    caches.logits_of(model, cache, decoder_input_ids=first, encoder_outputs=states)
    return cache


@dataclass(frozen=True)
class Convention:
    """How the two methods call the model."""

    width: int  # Of the encoder's states.
    is_stacked: bool  # The encoder gives one tensor, as ExecuTorch's ASR runner wants.
    counts: bool = False  # The decoder gets its cache's length as a number.
    has_transposed_keys: bool = False
    masked: int = 0

    def encode(self, model: Model, source: torch.Tensor) -> Tensors:
        """Tracing drops the rest of the decoder, since nothing returned depends on it."""
        cross = caches.tensors_of(
            filled_cache(model, _states(model, source, self.masked)).cross_attention_cache
        )
        return (torch.cat(cross),) if self.is_stacked else cross

    def decode(
        self, model: Model, own: Any, ids: torch.Tensor, *cross: torch.Tensor
    ) -> torch.Tensor:
        cross = cross[0].split(1) if self.is_stacked else cross
        cross = transposed_keys.viewed(cross) if self.has_transposed_keys else cross
        unread = cross[0].new_zeros(1, cross[0].shape[2], self.width)
        own = caches.counted(own) if self.counts else own
        cache = EncoderDecoderCache(own, caches.cache_of(cross))
        states = _Encoded(last_hidden_state=unread)
        return caches.logits_of(model, cache, decoder_input_ids=ids, encoder_outputs=states)


class _AsrStep(DecoderStep):
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        ids, cross, positions = inputs
        return super().forward(ids, positions, cross)


def build(subject: Subject, given: EncoderSource, asr_head: Head | None = None) -> EncoderDecoder:
    """With `asr_head`, the methods have the form that ExecuTorch's ASR runner takes."""
    model, limits, for_asr_runner = subject.model, window_of(subject), asr_head is not None
    head = asr_head or Head(count=subject.sizes.logits or 1)
    sources, bounds, least = given.examples, given.bounds, given.least
    hidden = [_states(model, source, given.masked) for source in sources]
    parts = Convention(hidden[0].shape[2], for_asr_runner, masked=given.masked)
    filled, cross = (
        filled_cache(model, hidden[0]).self_attention_cache,
        parts.encode(model, sources[0]),
    )

    def ordered(inputs: Any) -> Any:
        return [inputs[0], inputs[2], inputs[1]] if for_asr_runner else list(inputs)

    ids = tokens(model, 1, limits.capacity)
    example = ids[:, : limits.example], torch.arange(limits.example), *cross
    longest = [{2: hidden[-1].shape[1]} if bounds else {} for _ in cross]
    step = _AsrStep if for_asr_runner else DecoderStep
    for convention in (parts, replace(parts, counts=True)):
        module = step(model, convention.decode, filled, limits, head)
        decoder = trace(module, ordered(example), ordered([*limits.bounds, *longest]))
        if not any(map(is_unbounded, decoder.graph.nodes)):
            break
    programs = {
        "encoder": trace(ModelCall(model, parts.encode), (sources[0],), [bounds], least),
        "text_decoder": decoder,
    }
    transposes = not (for_asr_runner or bounds) and transposed_keys.pays(cross)
    if transposes:
        module = step(
            model, replace(convention, has_transposed_keys=True).decode, filled, limits, head
        )
        inputs = transposed_keys.Steps().inputs(example)
        programs[transposed_keys.DECODER] = trace(module, inputs, [*limits.bounds, *longest])
        programs[transposed_keys.TRANSPOSE] = trace(
            transposed_keys.Transpose(), cross[::2], longest[::2]
        )

    def reordered(trials: Any) -> Iterator[Trial]:
        return (replace(t, call=Call(ordered(t.call.inputs), t.call.method)) for t in trials)

    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def run(span: range) -> torch.Tensor:
        states, new = _Encoded(last_hidden_state=hidden[0]), ids[:, span.start : span.stop]
        return caches.logits_of(model, cache, decoder_input_ids=new, encoder_outputs=states)

    walk = TrialMaker("text_decoder", head, ids, cross)
    spans = limits.spans(model, filled)
    trials = list(reordered(walk.walked(spans, cache.self_attention_cache, run)))
    for source, states in zip(sources, hidden, strict=True):
        cross, short = parts.encode(model, source), tokens(model, 1, 6, seed=1)
        logits = logits_after(model, states, short)
        again = TrialMaker("text_decoder", head, short, cross).from_logits(limits.chunks(6), logits)
        label = f"an input of shape {list(source.shape)}"
        trials += [Trial(label, Call([source], "encoder"), cross), *reordered(again)]
    if transposes:
        trials = list(transposed_keys.Steps().trials(trials))

    def real_inputs(data: CalibrationData) -> Split[Trial]:
        found = _real_inputs(model, parts, limits, head, given.samples(data), data.progress)
        if transposes:
            steps = (t.call.inputs for t in found.calibration if t.call.method != "encoder")
            others = map(transposed_keys.Steps().inputs, list(steps))
            found.calibration.extend(trial(transposed_keys.DECODER, each) for each in others)
        return found.flat_map(lambda t: reordered([t]) if t.call.method == "text_decoder" else [t])

    plan = Blueprint(
        programs,
        trials,
        honours=(*decoding.HONOURS, *given.honours),
        constants=limits.constants(model, head),
        real_inputs=real_inputs,
        copies_inputs=False,
        most_tokens=limits.capacity,
        has_alternatives=transposes,
        names=_names(model.main_input_name, len(cross), for_asr_runner),
    )
    halves = Halves("encoder", "text_decoder", len(cross))
    if transposes:
        halves = replace(
            halves, decoder=transposed_keys.DECODER, transpose=transposed_keys.TRANSPOSE
        )
    example_logits = torch.zeros(1, min(head.count, 2), fx.shape(fx.results(decoder.graph)[-1])[2])
    return EncoderDecoder(plan, model, given, limits, halves, example_logits, {1: head.count})


def _names(source: str, count: int, for_asr_runner: bool) -> dict[str, Names]:
    cross = [f"{kind}_{layer}" for layer in range(count // 2) for kind in ("keys", "values")]
    if for_asr_runner:
        step = Names(["input_ids", "keys_and_values", "positions"], ["logits"])
        return {"encoder": Names([source], ["keys_and_values"]), "text_decoder": step}
    step = Names(["input_ids", "positions", *cross], ["logits"])
    return {
        "encoder": Names([source], cross),
        "text_decoder": step,
        transposed_keys.DECODER: step,
        transposed_keys.TRANSPOSE: Names(cross[::2], cross[::2]),
    }


def logits_after(model: Model, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    encoded = _Encoded(last_hidden_state=states)
    return model(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=False).logits


def _real_inputs(
    model: Model,
    parts: Convention,
    limits: ContextLimits,
    head: Head,
    sources: Split[torch.Tensor],
    progress: Progress,
) -> Split[Trial]:
    found: Split[Trial] = sources.with_samples([], [])
    items = [*sources.calibration, *sources.held_out]
    for number, source in enumerate(counted(progress, "running the model: sample", items, FEWER)):
        states, cross = _states(model, source, parts.masked), parts.encode(model, source)
        ids = greedy_ids(model, states, min(_WRITTEN_TOKENS, limits.capacity))
        if number < len(sources.calibration):
            found.calibration.append(trial("encoder", [source]))
            found.calibration.extend(
                trial("text_decoder", x) for x in limits.calibration(ids, *cross)
            )
            continue
        found.held_out.append(Trial(sources.source, Call([source], "encoder"), cross))
        reference = TrialMaker("text_decoder", head, ids, cross)
        found.held_out.extend(reference.held_out(logits_after(model, states, ids)))
    return found


def greedy_ids(model: Model, states: torch.Tensor, length: int) -> torch.Tensor:
    ids, ends = [decoding.start_token(model)], decoding.end_tokens(model)
    cache, encoded = EncoderDecoderCache(DynamicCache(), DynamicCache()), _Encoded(states)
    while len(ids) < length and (len(ids) == 1 or ids[-1] not in ends):
        last = torch.tensor([ids[-1:]])
        logits = caches.logits_of(model, cache, decoder_input_ids=last, encoder_outputs=encoded)
        ids.append(int(logits.argmax()))
    return torch.tensor([ids])
