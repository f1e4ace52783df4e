"""Image-text models, in the form that ExecuTorch's multimodal runner takes."""

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import cache as caches
from xnnconfigs.hub.decoders import decoding, sampling
from xnnconfigs.hub.decoders.decoding import ContextLimits, Head, TrialMaker
from xnnconfigs.hub.decoders.embeddings import Channels
from xnnconfigs.hub.decoders.forms import PROBED, CacheLayout
from xnnconfigs.hub.encoders import towers
from xnnconfigs.hub.encoders.towers import Tower
from xnnconfigs.hub.running.chat import ImageTextGenerator
from xnnconfigs.hub.task import (
    Accepted,
    Blueprint,
    Model,
    ModelCall,
    Subject,
    reading_pixels,
    tokens,
    trace,
    trial,
)
from xnnconfigs.hub.tasks import text_generation
from xnnconfigs.hub.tasks.auto import AutoTask
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.signature import Names

_IMAGES = 4
_BEFORE, _AFTER = 2, 4
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CALIBRATED_IMAGES = 8
_HONOURS = (*decoding.HONOURS, "batch", "image_size")


@dataclass(frozen=True)
class _Parts:
    """The three methods, in eager."""

    tower: Tower
    channels: Channels

    def see(self, model: Model, pixels: torch.Tensor) -> torch.Tensor:
        return self.channels.of_image(self.tower.features(model, pixels))

    def embed(self, model: Model, ids: torch.Tensor) -> torch.Tensor:
        return self.channels.of_text(model, ids)

    def decode(self, model: Model, cache: Any, embeddings: torch.Tensor) -> torch.Tensor:
        start = cache.get_seq_length() if self.channels.token_types else torch.tensor(0)
        return caches.logits_of(model, cache, **self.channels.arguments(embeddings, start))


def planned(subject: Subject) -> Blueprint:
    """If it refuses a model whose text alone can be exported, it says so."""
    try:
        return _planned(subject)
    except InputError as refusal:
        try:
            text_generation.TASK.planned(subject)
        except Exception:
            raise refusal from None
        other = text_generation.TASK.name
        raise InputError(f"{refusal}. --task {other} exports it without pictures.") from None


def _planned(given: Subject) -> Blueprint:
    tower, subject = towers.fitted(given)
    model, limits, head = subject.model, ContextLimits.of(subject), Head.of(subject)
    slots, marker = subject.sizes.batch or _IMAGES, model.config.image_token_id
    examples = images.example(subject, min(slots, 2))
    image = examples[:1].clone()
    text, filled = tokens(model, 1, limits.capacity), caches.growing_cache(model)
    text += text == marker
    caches.logits_of(model, filled, input_ids=text[:, :3])
    count = tower.features(model, image).shape[1]
    index, length = range(_BEFORE, _BEFORE + count), _BEFORE + count + _AFTER
    ids = text.clone()
    ids[:, index.start : index.stop] = marker
    prompt = {"input_ids": ids[:, :length], **tower.arguments(image)}
    if length > limits.capacity:
        raise InputError(f"an image has {count} tokens: raise the capacity, or lower its size")
    channels = replace(Channels.of(model, limits.capacity), token_types=_token_types(model, prompt))
    parts = _Parts(tower, channels)
    embeddings, logits = parts.embed(model, text), model(text[:, :PROBED], use_cache=False).logits
    sizes = replace(subject.sizes, chunk=subject.sizes.chunk or min(max(count, 2), limits.chunk))
    form = CacheLayout(model, parts.decode, filled, limits).with_blocks(embeddings, logits, sizes)
    form = form.with_rings(embeddings)
    limits = form.limits
    if count > limits.chunk:
        raise InputError(f"an image has {count} tokens: raise the chunk, or lower its size")
    embeddings[:, index.start : index.stop] = features = parts.see(model, image)

    some = text[:, -limits.example :]
    example = embeddings[:, : limits.example], torch.arange(limits.example)
    programs = {
        "vision_encoder": _vision_encoder(subject, parts, examples, slots),
        "token_embedding": trace(ModelCall(model, parts.embed), (some,), limits.bounds[:1]),
        "text_decoder": trace(form.step(head), example, limits.bounds),
    }
    cache = form.reference_cache(model)
    reference = TrialMaker("text_decoder", head, embeddings, rings=form.rings)
    if channels.token_types:
        prompt[channels.token_types] = (ids[:, :length] == marker).long()
    later = [range(max(span.start, length), span.stop) for span in limits.spans(model, filled)]
    trials = [
        Trial("an image", Call([image], "vision_encoder"), [features]),
        Trial("some tokens", Call([some], "token_embedding"), [parts.embed(model, some)]),
        *reference.from_logits(
            [*limits.chunks(index.start), index, *limits.chunks(length, index.stop)],
            caches.logits_of(model, cache, **prompt),
        ),
        *reference.walked(
            filter(None, later),
            cache,
            lambda span: caches.logits_of(model, cache, input_ids=ids[:, span.start : span.stop]),
            done=length,
        ),
    ]
    return Blueprint(
        programs,
        trials,
        honours=_HONOURS,
        constants=limits.constants(model, head),
        real_inputs=partial(_real_inputs, subject, parts, limits, head),
        names={
            "vision_encoder": Names(["pixel_values"], ["embeddings"]),
            "token_embedding": Names(["input_ids"], ["embeddings"]),
            "text_decoder": Names(["embeddings", "positions"], ["logits"]),
        },
        preprocessing=limits.preprocessing(subject, applies_rules=False)
        | {"image": images.preprocessing(subject) | {"token": marker, "tokens": count}},
        most_tokens=limits.capacity,
        notes=list(form.notes),
    )


def _vision_encoder(
    subject: Subject, parts: _Parts, examples: torch.Tensor, slots: int
) -> ExportedProgram:
    """A model that loops over its images in Python takes one in each call."""
    method = ModelCall(subject.model, parts.see)
    try:
        return reading_pixels(trace(method, (examples,), [{0: slots}]))
    except RuntimeError:
        if subject.sizes.batch:
            raise
        return reading_pixels(trace(method, (examples[:1],), [{}]))


def _token_types(model: Model, prompt: dict[str, torch.Tensor]) -> str | None:
    """The argument in which the processor says which tokens attend both ways, if that matters."""
    known = inspect.signature(model.forward).parameters
    name = next((name for name in _TOKEN_TYPES if name in known), None)
    if name is None:
        return None
    ids = prompt["input_ids"]
    is_image = (ids == model.config.image_token_id).long()
    other_end = torch.cat([ids[:, :-1], torch.where(ids[:, -1:] == 3, 4, 3)], 1)
    as_text = is_image * 0
    causal, ends_otherwise, with_image = (
        model(**prompt | {"input_ids": given, name: types}, use_cache=False).logits
        for given, types in ((ids, as_text), (other_end, as_text), (ids, is_image))
    )
    tolerance = 8 * torch.finfo(model.dtype).eps * causal.abs().max()
    if (ends_otherwise - causal)[:, :-1].abs().max() > tolerance:
        raise InputError(
            "its whole prompt attends both ways, and ExecuTorch's runner feeds a prompt in parts"
        )
    return name if (with_image - causal).abs().max() > tolerance else None


def _real_inputs(
    subject: Subject,
    parts: _Parts,
    limits: ContextLimits,
    head: Head,
    data: CalibrationData,
) -> Split[Trial]:
    """Without the user's pictures, the vision encoder is checked, and is not calibrated."""
    data.require("texts", "pictures")
    model, banned = subject.model, (subject.model.config.image_token_id,)
    texts = sampling.texts_for(subject, data, limits.capacity, banned)
    pictures = data.split("pictures", lambda: stand_ins.pictures()[:1])
    seen = pictures.calibration
    pixels = [images.pixels_of(subject, picture) for picture in seen[:_CALIBRATED_IMAGES]]
    embeddings = [parts.embed(model, ids) for ids in texts.calibration]
    for at, image in enumerate(pixels):
        embeddings.insert(2 * at + 1, parts.see(model, image)[0])
    held_out = []
    for picture in pictures.held_out[:2]:
        call = Call([images.pixels_of(subject, picture)], "vision_encoder")
        wanted = [parts.see(model, *call.inputs)]
        held_out.append(Trial("a picture", call, wanted, False, True, [Meaning.EMBEDDING]))
    for ids in texts.held_out:
        reference = TrialMaker("text_decoder", head, parts.embed(model, ids[None]))
        held_out += reference.held_out(model(input_ids=ids[None], use_cache=False).logits)
    calibration = [trial("vision_encoder", [image]) for image in pixels]
    calibration += [trial("text_decoder", call) for call in limits.calibration(embeddings)]
    return Split(calibration, held_out, texts.source + " and your pictures" * bool(seen))


TASK = AutoTask(
    "image-text-to-text",
    "ImageTextToText",
    "IMAGE_TEXT_TO_TEXT",
    planned,
    ImageTextGenerator,
    lambda subject: Accepted(_HONOURS, ["texts", "pictures"]),
)
