"""Image-text models, in the form that ExecuTorch's multimodal runner takes."""

import contextlib
from typing import Any

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub import decoding
from xnnconfigs.hub.encoders import example_images
from xnnconfigs.hub.plan import Expectation, Method, Plan, Subject, tokens, traced
from xnnconfigs.runtime.calls import Call

_IMAGES = 4
_USAGE = """\
from executorch.extension.llm import runner
model = runner.MultimodalRunner(path, f"{{folder}}/tokenizer.json")
# `before` and `after` are the prompt around the image's tokens. `pixels` is float32{shape}.
text, image = runner.make_text_input, runner.make_image_input
settings = runner.GenerationConfig(max_new_tokens=64, temperature=0.0)
model.generate([text(before), image(pixels), text(after)], settings)"""


def planned(subject: Subject) -> Plan:
    model, window = subject.model, decoding.Window.of(subject)
    slots = subject.sizes.batch or _IMAGES
    images = example_images(subject, min(slots, 2))
    by_sample = _takes_samples(model, images[:1])

    def see(model: Any, images: torch.Tensor) -> torch.Tensor:
        found = model.get_image_features(images[None] if by_sample else images).pooler_output
        features = found if isinstance(found, torch.Tensor) else torch.cat(list(found))
        return features.reshape(1, -1, features.shape[-1])

    def embed(model: Any, ids: torch.Tensor) -> torch.Tensor:
        return model.get_input_embeddings()(ids)

    def decode(model: Any, cache: Any, embeddings: torch.Tensor) -> torch.Tensor:
        return decoding.logits_of(model, cache, inputs_embeds=embeddings)

    image, text = images[:1].clone(), tokens(model, 1, 6)
    features, marker = see(model, image), model.config.image_token_id
    if features.shape[1] > min(window.chunk, window.capacity - text.shape[1]):
        raise InputError(f"an image has {features.shape[1]} tokens: raise the chunk or capacity")
    text = text + (text == marker)
    ids = torch.cat([text[:, :2], torch.full(features.shape[:2], marker), text[:, 2:]], 1)
    logits = model(input_ids=ids, pixel_values=image[None] if by_sample else image).logits
    merged = torch.cat([embed(model, text[:, :2]), features, embed(model, text[:, 2:])], 1)

    filled, count = decoding.growing_cache(), window.example
    decode(model, filled, merged[:, :count])
    step = decoding.Step(model, decode, filled, window.capacity)
    bounds = [{1: window.chunk}, {0: window.chunk}]
    programs = {
        "vision_encoder": traced(Method(model, see), (images,), [{0: slots}]),
        "token_embedding": traced(Method(model, embed), (text[:, :count],), bounds[:1]),
        "text_decoder": traced(step, (merged[:, :count], torch.arange(count)), bounds),
    }
    expectations = [
        Expectation(Call([image], "vision_encoder"), (features,)),
        Expectation(Call([text[:, :count]], "token_embedding"), (embed(model, text[:, :count]),)),
        *window.expectations("text_decoder", merged, logits),
    ]
    usage = _USAGE.format(shape=list(image.shape))
    return Plan(programs, expectations, usage, window.constants(model))


def _takes_samples(model: Any, images: torch.Tensor) -> bool:
    """Whether the model wants [samples, images, ...]. Its signature does not say."""
    for by_sample in (False, True):
        with contextlib.suppress(ValueError, RuntimeError, TypeError, AttributeError):
            model.get_image_features(images[None] if by_sample else images)
            return by_sample
    raise InputError("only image-text models that take images of one fixed size are exported")
