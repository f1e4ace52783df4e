"""`--short-audio`: Whisper computes only the positions that hold sound.

Whisper pads each sound to 30 s, and repeats itself if the padding is cut off. But the padding's
keys and values hardly depend on the speech. So each attention over the encoder's positions gets
them as a few constant centres. A centre's score grows by the logarithm of the number of positions
that it stands for, which for a full window is none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from xnnconfigs.analysis.outputs import Meaning, Measured
from xnnconfigs.checking.accuracy.summary import Accuracy, Basis, Pair
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.media import Sound
from xnnconfigs.hub.data.sounds import Listener
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import seq2seq, transposed_keys
from xnnconfigs.hub.decoders.decoding import DecoderStep, Head
from xnnconfigs.hub.decoders.search import Halves
from xnnconfigs.hub.speech.features import counted, length_of
from xnnconfigs.hub.speech.transcribing import MOST_SAMPLES
from xnnconfigs.hub.task import (
    Model,
    Subject,
    Tensors,
    sharing_weights,
    tokens,
    trace,
    trace_region,
    trial,
)

CUT, ENCODER, DECODER = "short_features", "short_encoder", "short_decoder"
_CENTRES, _ROUNDS = 128, 8
_STEP, _MARGIN = 20, 24  # The computed positions grow in steps, and reach that far past the sound.
_SECONDS_HEARD = 1.5  # Of each clip that the centres come from, so that the rest is padding.
_LEAST_CLIPS, _MOST_CLIPS, _WRITTEN_TOKENS = 3, (8, 8), 32
_NO_POSITION = -1e30
_ATTENTION = "xnnconfigs_stored_padding"
_PARTS = ("conv1", "conv2", "embed_positions", "layers", "layer_norm")


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Any:
    """`module.with_padding` returns the keys and values to attend to, and what their scores get."""
    if hasattr(module, "with_padding"):
        k, v, mask = module.with_padding(k, v)
    return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **given)


def applies_to(subject: Subject) -> bool:
    is_whisper = type(Listener(subject).extractor) is transformers.WhisperFeatureExtractor
    has_timestamps = hasattr(subject.model.generation_config, "no_timestamps_token_id")
    return (
        is_whisper
        and has_timestamps
        and all(hasattr(subject.model.get_encoder(), n) for n in _PARTS)
    )


class Centres(torch.nn.Module):
    """One attention's padding, by k-means over each head's keys, [heads, positions, channels]."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        positions = keys.shape[1]
        count = min(_CENTRES, positions)
        centres = keys[:, torch.linspace(positions // 25, positions - 1, count).long()]
        for _ in range(_ROUNDS):
            members = F.one_hot(torch.cdist(keys, centres).argmin(-1), count).float()
            sizes = members.sum(1)[..., None]
            centres = (members.mT @ keys + 1e-3 * centres) / (sizes + 1e-3)
        later = [members[:, start:].sum(1) for start in range(0, positions + _STEP, _STEP)]
        self.keys = torch.nn.Buffer(centres[None])
        self.values = torch.nn.Buffer((members.mT @ values / sizes.clamp(min=1))[None])
        self.weights = torch.nn.Buffer(torch.stack(later).log().clamp(min=_NO_POSITION))

    def forward(self, keys: Tensor, values: Tensor) -> Tensors:
        """Returns the keys and values with the centres before them, and what each score gets."""
        count = keys.shape[2]
        step = (torch.full((1,), count) + (_STEP - 1)) // _STEP
        added = F.pad(self.weights.index_select(0, step), (0, count))[:, :, None]
        joined = (
            torch.cat([own.to(x.dtype), x], 2)
            for own, x in ((self.keys, keys), (self.values, values))
        )
        return *joined, added.to(keys.dtype)


class ShortWhisper:
    """A copy of the model that takes features of any length."""

    def __init__(self, subject: Subject, clips: Sequence[Sound]) -> None:
        self.listener, self.model = Listener(subject), sharing_weights(subject.model)
        masks = transformers.AttentionMaskInterface
        masks.register(_ATTENTION, masks()["sdpa"])
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        self.model.set_attn_implementation(_ATTENTION)
        self.inner = [layer.self_attn for layer in self.model.get_encoder().layers]
        self.cross = [layer.encoder_attn for layer in self.model.get_decoder().layers]
        self.positions = self.model.get_encoder().embed_positions.num_embeddings
        self.padding = torch.nn.ModuleList(Centres(*means) for means in self._mean_padding(clips))
        for attention, centres in zip(self.inner, self.padding, strict=False):
            attention.with_padding = centres.forward

    def _mean_padding(self, clips: Sequence[Sound]) -> list[Tensor]:
        sums: dict[Any, Tensor] = {}

        def note(attention: Any, keys: Tensor, values: Tensor) -> Any:
            sums[attention] = sums.get(attention, 0) + torch.cat([keys, values]).float()
            return keys, values, None

        for attention in (*self.inner, *self.cross):
            attention.with_padding = partial(note, attention)
        for clip in clips:
            samples = clip.at(self.listener.rate)[: round(_SECONDS_HEARD * self.listener.rate)]
            self.model(
                self.listener.input_of(Sound(samples)), decoder_input_ids=tokens(self.model, 1, 1)
            )
        for attention in self.cross:
            del attention.with_padding
        return [sums[attention] / len(clips) for attention in (*self.inner, *self.cross)]

    def cut(self, features: Tensor, samples: Tensor) -> Tensor:
        heard = length_of(samples) // (2 * self.listener.extractor.hop_length) + _MARGIN
        frames = (heard // _STEP + 1) * (2 * _STEP)
        count = counted(frames, min(2 * _STEP, features.shape[2]), features.shape[2])
        return features.narrow(2, 0, count).clone()

    def encode(self, model: Model, features: Tensor) -> Tensors:
        """Returns each layer's keys, transposed, and values, and then what their scores get."""
        encoder = model.get_encoder()
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).mT
        x = x + encoder.embed_positions(torch.arange(x.shape[1]))
        for layer in encoder.layers:
            x = layer(x, None)
        own = caches.tensors_of(
            seq2seq.filled_cache(model, encoder.layer_norm(x)).cross_attention_cache
        )
        centres = self.padding[len(self.inner) :]
        found = [each(*pair) for each, *pair in zip(centres, own[::2], own[1::2], strict=True)]
        cross = transposed_keys.viewed([x for each in found for x in each[:2]])
        return *(x.contiguous() for x in cross), *(each[2] for each in found)

    def decode(self, model: Model, cache: Any, ids: Tensor, *cross: Tensor) -> Tensor:
        count = len(self.cross)
        for attention, added in zip(self.cross, cross[2 * count :], strict=True):
            attention.with_padding = partial(lambda mask, k, v: (k, v, mask), added)
        try:
            convention = seq2seq.Convention(model.config.d_model, False, has_transposed_keys=True)
            return convention.decode(model, cache, ids, *cross[: 2 * count])
        finally:
            for attention in self.cross:
                del attention.with_padding

    def features_of(self, clip: Sound) -> Tensor:
        samples = torch.tensor(clip.at(self.listener.rate))[None]
        return self.cut(self.listener.input_of(clip), samples)


@dataclass(frozen=True)
class _Clip:
    """What the whole model makes of a sound, and what the short one gets of it."""

    features: Tensor
    cross: Tensors
    ids: Tensor
    logits: Tensor

    @classmethod
    def of(cls, subject: Subject, short: ShortWhisper, capacity: int, sound: Sound) -> "_Clip":
        model, features = subject.model, short.features_of(sound)
        states = model.get_encoder()(short.listener.input_of(sound))[0]
        ids = seq2seq.greedy_ids(model, states, min(_WRITTEN_TOKENS, capacity))
        logits = seq2seq.logits_after(model, states, ids).float()
        return cls(features, short.encode(short.model, features), ids, logits)


def add_regions(subject: Subject, parts: seq2seq.EncoderDecoder) -> Halves:
    """Also measures what the stored padding loses, on the clips that are held out."""
    data, plan, limits = subject.shortcuts.speech, parts.plan, parts.limits
    if data is None or len(data.sounds) < _LEAST_CLIPS:
        raise InputError(
            f"--short-audio learns Whisper's padding from speech. Give it at least {_LEAST_CLIPS} "
            "clips, of any voice, with --calibration."
        )
    sounds = data.split("sounds").at_most(*_MOST_CLIPS)
    short = ShortWhisper(subject, sounds.calibration)
    model, clips = short.model, sounds.map(partial(_Clip.of, subject, short, limits.capacity))
    plan.accuracy = _accuracy(short, clips, subject.shortcuts.max_loss)

    whole, heard = parts.source.examples[0], torch.zeros(1, 9)
    frames, least = whole.shape[2], min(2 * _STEP, whole.shape[2])
    example = whole[..., : max(frames // 2 // least * least, least)]
    cross = short.encode(model, example)
    keys = short.positions + min(_CENTRES, short.positions) if frames > least else 1
    bounds = [*[{3: keys}, {2: keys}] * len(short.cross), *[{3: keys}] * len(short.cross)]
    filled = seq2seq.filled_cache(subject.model, subject.model.get_encoder()(whole)[0])
    head = Head(count=subject.sizes.logits or 1)
    step = DecoderStep(model, short.decode, filled.self_attention_cache, limits, head)
    inputs = tokens(model, 1, limits.example), torch.arange(limits.example), *cross
    encoder = partial(short.encode, model)
    regions = {
        CUT: trace_region(short.cut, (whole, heard), [{}, {1: MOST_SAMPLES}]),
        ENCODER: trace_region(
            encoder,
            (example,),
            [{2: frames if frames > least else 1}],
            least,
            model=model,
            padding=short.padding,
        ),
        DECODER: trace(step, inputs, [*limits.bounds, *bounds]),
    }
    plan.programs |= regions
    plan.linking = plan.linking.joined({}, regions)
    assert plan.real_inputs
    plan.real_inputs = partial(_with_short_calls, plan.real_inputs, parts, clips)
    return Halves(ENCODER, DECODER, len(cross), cut=CUT)


def _accuracy(short: ShortWhisper, clips: Split[_Clip], max_loss: float | None) -> Accuracy | None:
    pairs = []
    for clip in clips.held_out:
        got = short.decode(short.model, transformers.DynamicCache(), clip.ids, *clip.cross)
        tokens = zip(got.split(1, 1), clip.logits.split(1, 1), strict=True)
        pairs += [Pair("forward", Measured(0, Meaning.LOGITS), *each) for each in tokens]
    return Accuracy.of(pairs, Basis(clips.source), max_loss)


def _with_short_calls(
    real_inputs: Any, parts: seq2seq.EncoderDecoder, clips: Split[_Clip], data: CalibrationData
) -> Split[Trial]:
    found, calls = real_inputs(data), []
    for clip in clips.calibration:
        calls.append(trial(ENCODER, [clip.features]))
        calls += [trial(DECODER, x) for x in parts.limits.calibration(clip.ids, *clip.cross)]
    return replace(found, calibration=[*found.calibration, *calls])
