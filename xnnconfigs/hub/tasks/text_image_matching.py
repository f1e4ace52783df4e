"""Two towers. A text and an image that belong together get unit vectors with a large product."""

from functools import partial

import torch.nn.functional as F

from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.encoders.encoder import Encoder, Outputs, blueprint_of
from xnnconfigs.hub.encoders.modalities import Inputs
from xnnconfigs.hub.running.embeddings import TextImageMatcher
from xnnconfigs.hub.task import Accepted, Blueprint, Model, Subject, known_positions
from xnnconfigs.hub.tasks.auto import AutoTask

_ACCEPTED = Accepted(("capacity", "batch", "image_size"), ["texts", "pictures"])


def _embedded(tower: str, model: Model, inputs: Inputs) -> Outputs:
    features = getattr(model, f"get_{tower}_features")(**inputs).pooler_output
    return {f"{tower}_embeds": F.normalize(features, dim=-1)}


def planned(subject: Subject) -> Blueprint:
    model = subject.model
    # A tower that reads its last token was trained on texts that fill all of its positions.
    is_padded = hasattr(model.text_model, "head")
    length = known_positions(model.text_model) if is_padded else None
    words = modalities.text(subject, model.text_model, truncate_at=length)
    methods = [
        Encoder("text_encoder", words, partial(_embedded, "text"), ["text_embeds"]),
        Encoder(
            "vision_encoder",
            modalities.pictures(subject),
            partial(_embedded, "image"),
            ["image_embeds"],
        ),
    ]
    plan = blueprint_of(subject, methods)
    if hasattr(model, "logit_scale"):
        plan.constants["get_logit_scale"] = model.logit_scale.exp().item()
    plan.preprocessing["text"]["is_padded"] = is_padded
    plan.preprocessing["scores"] = {
        "function": "sigmoid" if hasattr(model, "logit_bias") else "softmax",
        "scale": plan.constants.get("get_logit_scale", 1 / float(getattr(model, "temperature", 1))),
        "bias": float(getattr(model, "logit_bias", 0)),
    }
    return plan


TASK = AutoTask(
    "text-image-matching",
    "ZeroShotImageClassification",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    planned,
    TextImageMatcher,
    lambda subject: _ACCEPTED,
)
