"""SAM and its kin, as two methods, so that a click does not run the image encoder again."""

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trial import Trial
from xnnconfigs.compat.names import tree_leaves, tree_map_only
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.running.pictures import MaskGenerator
from xnnconfigs.hub.task import (
    Accepted,
    Blueprint,
    Model,
    ModelCall,
    Subject,
    Tensors,
    reading_pixels,
    trace,
    trial,
)
from xnnconfigs.hub.tasks.auto import AutoTask
from xnnconfigs.runtime.signature import Names

_POINTS = 16
_SEEN, _UNSEEN = 8, 2
_ACCEPTED = Accepted(["capacity"], ["pictures"])


@dataclass(frozen=True)
class _Segmenter:
    """The two methods, in eager. Features of several scales travel as one row."""

    like: Any  # What the model's `get_image_embeddings` returns.

    def encode(self, model: Model, pixels: torch.Tensor) -> torch.Tensor:
        found = model.get_image_embeddings(pixels)
        if isinstance(found, torch.Tensor):
            return found.contiguous()
        return torch.cat([x.reshape(1, -1) for x in tree_leaves(found)], 1)

    def decode(self, model: Model, *inputs: torch.Tensor) -> Tensors:
        features, points, labels = inputs
        parts = iter(features.flatten().split([x.numel() for x in tree_leaves(self.like)]))
        found = tree_map_only(torch.Tensor, lambda x: next(parts).view(x.shape), self.like)
        given = {"image_embeddings": found}
        if "intermediate_embeddings" in inspect.signature(model.forward).parameters:
            given = {"image_embeddings": found[0], "intermediate_embeddings": found[1]}
        return _results(model(**given, input_points=points, input_labels=labels))


def _results(found: Any) -> Tensors:
    return found.iou_scores, found.pred_masks


def _clicks(pixels: torch.Tensor, count: int, seed: int = 0) -> Tensors:
    places = torch.rand(1, 1, count, 2, generator=torch.Generator().manual_seed(seed))
    labels = (torch.arange(count) % 3 != 2).long().view(1, 1, -1)
    return (places * min(pixels.shape[2:])).to(pixels.dtype), labels


def planned(subject: Subject) -> Blueprint:
    model, pixels = subject.model, images.example(subject, 1)
    parts, most = _Segmenter(model.get_image_embeddings(pixels)), subject.sizes.capacity or _POINTS
    features, (points, labels) = parts.encode(model, pixels), _clicks(pixels, 3)
    whole = model(pixel_values=pixels, input_points=points, input_labels=labels)
    trials = [
        trial("vision_encoder", [pixels], [features]),
        trial("mask_decoder", [features, points, labels], _results(whole)),
        *(_clicked(model, parts, features, _clicks(pixels, count)) for count in (1, most)),
    ]
    decoder, bounds = ModelCall(model, parts.decode), [{}, {2: most}, {2: most}]
    programs = {
        "vision_encoder": reading_pixels(trace(ModelCall(model, parts.encode), (pixels,), [{}])),
        "mask_decoder": trace(decoder, (features, points, labels), bounds),
    }

    real_inputs = partial(_real_inputs, subject, parts)
    height, width = pixels.shape[2:]
    limits = {"get_image_height": height, "get_image_width": width, "get_max_points": most}
    return Blueprint(
        programs,
        trials,
        honours=_ACCEPTED.options,
        constants=limits,
        real_inputs=real_inputs,
        keeps_float=["mask_decoder"],
        names={
            "vision_encoder": Names(["pixel_values"], ["features"]),
            "mask_decoder": Names(["features", "points", "labels"], ["scores", "masks"]),
        },
        preprocessing={"image": images.preprocessing(subject)},
    )


def _clicked(model: Model, parts: _Segmenter, features: torch.Tensor, clicks: Tensors) -> Trial:
    return trial("mask_decoder", [features, *clicks], parts.decode(model, features, *clicks))


def _real_inputs(subject: Subject, parts: _Segmenter, data: CalibrationData) -> Split[Trial]:
    data.require("pictures")
    pictures = data.split("pictures", lambda: stand_ins.pictures()[:1]).at_most(_SEEN, _UNSEEN)

    def trials(given: list[Any], clicks: int) -> list[Trial]:
        found = []
        for seed, picture in enumerate(given):
            pixels = images.pixels_of(subject, picture)
            features = parts.encode(subject.model, pixels)
            found.append(trial("vision_encoder", [pixels], [features]))
            found.append(_clicked(subject.model, parts, features, _clicks(pixels, clicks, seed)))
        return [replace(each, meanings=[Meaning.SIGNAL] * len(each.wanted)) for each in found]

    return pictures.with_samples(trials(pictures.calibration, 2), trials(pictures.held_out, 1))


TASK = AutoTask(
    "mask-generation",
    "MaskGeneration",
    "MASK_GENERATION",
    planned,
    MaskGenerator,
    lambda subject: _ACCEPTED,
)
