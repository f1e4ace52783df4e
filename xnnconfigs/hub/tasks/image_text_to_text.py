"""Image-text models, in the form that ExecuTorch's multimodal runner takes."""

import contextlib
import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trials import Trial
from xnnconfigs.core.errors import InputError
from xnnconfigs.hub import image_tokens, images, usage
from xnnconfigs.hub.calibration_data import CalibrationData, stand_in_pictures
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import sampling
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
from xnnconfigs.runtime.calls import Call

_IMAGES = 4
_BEFORE, _AFTER = 2, 4
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CALIBRATED_IMAGES = 8


@dataclass(frozen=True)
class _Parts:
    """The three methods, in eager."""

    by_sample: bool  # The model wants [samples, images, ...].
    capacity: int
    token_types: str | None = None  # The argument by which image tokens attend both ways.

    def see(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        found = model.get_image_features(self.given(pixels)).pooler_output
        features = found if isinstance(found, torch.Tensor) else torch.cat(list(found))
        features = features.reshape(1, -1, features.shape[-1])
        return image_tokens.marked(features) if self.token_types else features

    def embed(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        return model.get_input_embeddings()(ids)

    def decode(self, model: Any, cache: Any, embeddings: torch.Tensor) -> torch.Tensor:
        types = {}
        if self.token_types:
            start = cache.get_seq_length()
            types[self.token_types] = image_tokens.token_types(embeddings, start, self.capacity)
        return caches.logits_of(model, cache, inputs_embeds=embeddings, **types)

    def given(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels[None] if self.by_sample else pixels


def planned(subject: Subject) -> Blueprint:
    model, window, head = subject.model, Window.of(subject), Head.of(subject)
    slots, marker = subject.sizes.batch or _IMAGES, model.config.image_token_id
    examples = images.example(subject, min(slots, 2))
    image = examples[:1].clone()
    parts = _Parts(_takes_samples(model, image), window.capacity)
    ids, filled = tokens(model, 1, window.capacity), caches.growing_cache(model)
    ids += ids == marker
    parts.decode(model, filled, parts.embed(model, ids[:, :3]))
    window, count = window.for_cache(filled), parts.see(model, image).shape[1]
    if count > min(window.chunk, window.capacity - _BEFORE - _AFTER):
        raise InputError(f"an image has {count} tokens: raise the chunk or capacity")
    index, length = range(_BEFORE, _BEFORE + count), _BEFORE + count + _AFTER
    embeddings = parts.embed(model, ids)
    ids[:, index.start : index.stop] = marker
    parts = replace(parts, token_types=_token_types(model, ids[:, :length], parts.given(image)))
    embeddings[:, index.start : index.stop] = features = parts.see(model, image)

    text, step = (
        ids[:, -window.example :],
        DecoderStep(model, parts.decode, filled, window.capacity, head),
    )
    example = embeddings[:, : window.example], torch.arange(window.example)
    programs = {
        "vision_encoder": _vision_encoder(subject, parts, examples, slots),
        "token_embedding": traced(Method(model, parts.embed), (text,), window.bounds[:1]),
        "text_decoder": traced(step, example, window.bounds),
    }
    cache, reference = caches.growing_cache(model), Reference("text_decoder", head, embeddings)
    types = {parts.token_types: (ids[:, :length] == marker).long()} if parts.token_types else {}
    prompt = {"input_ids": ids[:, :length], "pixel_values": parts.given(image), **types}
    later = [range(max(span.start, length), span.stop) for span in window.spans(model, filled)]
    trials = [
        Trial("an image", Call([image], "vision_encoder"), [features]),
        Trial("some tokens", Call([text], "token_embedding"), [parts.embed(model, text)]),
        *reference.from_logits(
            [*window.chunks(index.start), index, *window.chunks(length, index.stop)],
            caches.logits_of(model, cache, **prompt),
        ),
        *reference.walked(
            filter(None, later),
            cache,
            lambda span: caches.logits_of(model, cache, input_ids=ids[:, span.start : span.stop]),
            done=length,
        ),
    ]
    real_inputs = partial(_real_inputs, subject, parts, window, head)
    code = usage.picture_chat(subject.processor, list(image.shape))
    return Blueprint(
        programs, trials, real_inputs, code, window.constants(model), most_tokens=window.capacity
    )


def _vision_encoder(
    subject: Subject, parts: _Parts, examples: torch.Tensor, slots: int
) -> ExportedProgram:
    """A model that loops over its images in Python takes one in each call."""
    method = Method(subject.model, parts.see)
    try:
        return traced(method, (examples,), [{0: slots}])
    except RuntimeError:
        if subject.sizes.batch:
            raise
        return traced(method, (examples[:1],), [{}])


def _takes_samples(model: Any, pixels: torch.Tensor) -> bool:
    """Whether the model wants [samples, images, ...]. Its signature does not say."""
    for by_sample in (False, True):
        with contextlib.suppress(ValueError, RuntimeError, TypeError, AttributeError):
            model.get_image_features(pixels[None] if by_sample else pixels)
            return by_sample
    raise InputError("only image-text models that take images of one fixed size are exported")


def _token_types(model: Any, ids: torch.Tensor, pixels: torch.Tensor) -> str | None:
    """The argument in which the processor says which tokens attend both ways, if that matters."""
    known = inspect.signature(model.forward).parameters
    name = next((name for name in _TOKEN_TYPES if name in known), None)
    if name is None:
        return None
    is_image = (ids == model.config.image_token_id).long()
    other_end = torch.cat([ids[:, :-1], torch.where(ids[:, -1:] == 3, 4, 3)], 1)
    as_text = is_image * 0
    causal, ends_otherwise, with_image = (
        model(input_ids=given, pixel_values=pixels, use_cache=False, **{name: types}).logits
        for given, types in ((ids, as_text), (other_end, as_text), (ids, is_image))
    )
    tolerance = 8 * torch.finfo(model.dtype).eps * causal.abs().max()
    if (ends_otherwise - causal)[:, :-1].abs().max() > tolerance:
        raise InputError(
            "its whole prompt attends both ways, and ExecuTorch's runner feeds a prompt in parts"
        )
    if (with_image - causal).abs().max() <= tolerance:
        return None
    if model.dtype != torch.float32:
        raise InputError("its image tokens attend both ways, which needs the model in float32")
    return name


def _real_inputs(
    subject: Subject,
    parts: _Parts,
    window: Window,
    head: Head,
    data: CalibrationData,
    is_thorough: bool,
    progress: Progress,
) -> RealInputs:
    """Without the user's pictures, the vision encoder is checked, and is not calibrated."""
    data.require("texts", "pictures")
    model, banned = subject.model, (subject.model.config.image_token_id,)
    texts = sampling.texts_for(subject, data, window.capacity, is_thorough, progress, banned)
    seen, unseen = data.split("pictures")
    pixels = [images.pixels_of(subject, picture) for picture in seen[:_CALIBRATED_IMAGES]]
    embeddings = [parts.embed(model, ids) for ids in texts.seen]
    for at, image in enumerate(pixels):
        embeddings.insert(2 * at + 1, parts.see(model, image)[0])
    held_out = []
    for picture in unseen[:2] or stand_in_pictures()[:1]:
        call = Call([images.pixels_of(subject, picture)], "vision_encoder")
        wanted = [parts.see(model, *call.inputs)]
        held_out.append(Trial("a picture", call, wanted, False, True, [Meaning.EMBEDDING]))
    for ids in texts.held_out:
        reference = Reference("text_decoder", head, parts.embed(model, ids[None]))
        held_out += reference.held_out(model(input_ids=ids[None], use_cache=False).logits)
    calibration: dict[str, list[Tensors]] = {
        "vision_encoder": [(image,) for image in pixels],
        "text_decoder": window.calibration(embeddings),
    }
    return RealInputs(texts.source + " and your pictures" * bool(seen), calibration, held_out)
