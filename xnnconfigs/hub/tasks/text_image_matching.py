"""Two towers. A text and an image that belong together get unit vectors with a large product."""

from functools import partial

import torch.nn.functional as F

from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.encoders.encoder import Encoder, Outputs, blueprint_of
from xnnconfigs.hub.encoders.modalities import Inputs
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Model, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_MATCH = """
words = processor(text=text, padding={padding}, truncation=True, return_tensors="pt")
mask = words.get("attention_mask", torch.ones_like(words["input_ids"]))
encoder = program.load_method("text_encoder")
texts = zip(words["input_ids"][:, None], mask[:, None])
text_embeds = torch.cat([encoder.execute(list(one))[0].clone() for one in texts])
{pixels}
encoder = program.load_method("vision_encoder")
pictures = inputs["pixel_values"].contiguous().split(1)
image_embeds = torch.cat([encoder.execute([one])[0].clone() for one in pictures])
similarity = text_embeds @ image_embeds.T"""


def _embedded(tower: str, model: Model, inputs: Inputs) -> Outputs:
    features = getattr(model, f"get_{tower}_features")(**inputs).pooler_output
    return {f"{tower}_embeds": F.normalize(features, dim=-1)}


def planned(subject: Subject) -> Blueprint:
    model = subject.model
    words = modalities.text(subject, model.text_model)
    methods = [
        Encoder("text_encoder", words, partial(_embedded, "text")),
        Encoder("vision_encoder", modalities.pictures(subject), partial(_embedded, "image")),
    ]
    # A tower that reads its last token was trained on texts that fill all of its positions.
    padding = '"max_length"' if hasattr(model.text_model, "head") else "True"
    code = usage.load(subject) + _MATCH.format(padding=padding, pixels=usage.pixels(subject))
    plan = blueprint_of(subject, methods, code)
    if hasattr(model, "logit_scale"):
        plan.constants["get_logit_scale"] = model.logit_scale.exp().item()
    return plan


TASK = AutoTask(
    "text-image-matching", "ZeroShotImageClassification", "ZERO_SHOT_IMAGE_CLASSIFICATION", planned
)
