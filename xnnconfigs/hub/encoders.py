"""Text and image encoders and classifiers: one method, which returns the model's tensors."""

import inspect
from typing import Any

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.plan import Expectation, Method, Plan, Subject, Tensors, noise, tokens, traced
from xnnconfigs.runtime.calls import Call

_LENGTH, _IMAGES, _SIDE = 512, 4, 224
_PAIR_TASKS = ("text-classification", "question-answering")
_USAGE = """\
import transformers
from executorch.runtime import Runtime
method = Runtime.get().load_program(path).load_method("forward")
inputs = transformers.AutoProcessor.from_pretrained(folder)({given}, return_tensors="pt")
{outputs}, = method.execute([inputs[name] for name in {names}])"""


def planned(subject: Subject) -> Plan:
    model = subject.model
    if model.config.is_encoder_decoder and subject.task == "feature-extraction":
        raise InputError("an encoder-decoder is exported with its language head only")
    if model.main_input_name == "input_ids":
        batch, length = subject.sizes.batch or 1, _longest(subject)
        given, bounds = "text", {0: batch, 1: length}
        examples = [_text(subject, min(batch, 2), 7), _text(subject, 1, min(length, 20))]
    elif model.main_input_name == "pixel_values":
        batch = subject.sizes.batch or _IMAGES
        given, bounds = "image", {0: batch}
        examples = [{"pixel_values": example_images(subject, n)} for n in (min(batch, 2), 1)]
    else:
        raise InputError(f"the model takes {model.main_input_name}, and not tokens or images")
    names = list(examples[0])
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters

    def results(model: Any, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        settings = {"use_cache": False} if takes_cache else {}
        found = model(**dict(zip(names, inputs, strict=True)), **settings, return_dict=True)
        return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}

    def run(model: Any, *inputs: torch.Tensor) -> Tensors:
        return tuple(results(model, *inputs).values())

    calls = [list(example.values()) for example in examples]
    wanted = [results(model, *call) for call in calls]
    program = traced(Method(model, run), tuple(calls[0]), [bounds] * len(names))
    pairs = zip(calls, wanted, strict=True)
    expectations = [Expectation(Call(call), tuple(outputs.values())) for call, outputs in pairs]
    usage = _USAGE.format(given=given, outputs=", ".join(wanted[0]), names=names)
    return Plan({"forward": program}, expectations, usage)


def _longest(subject: Subject) -> int:
    most = getattr(subject.model.config, "max_position_embeddings", None)
    return subject.sizes.positions(most, _LENGTH)


def _text(subject: Subject, batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = tokens(subject.model, batch, length)
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    tells_pairs_apart = "token_type_ids" in getattr(subject.processor, "model_input_names", ())
    has_types = getattr(subject.model.config, "type_vocab_size", 0) > 1
    if subject.task in _PAIR_TASKS and tells_pairs_apart and has_types:
        inputs["token_type_ids"] = (torch.arange(length) > 2).long().repeat(batch, 1)
    return inputs


def example_images(subject: Subject, count: int) -> torch.Tensor:
    """In the size that the model's processor makes, or else the one that its config names."""
    config = getattr(subject.model.config, "vision_config", subject.model.config)
    side = getattr(config, "image_size", _SIDE)
    shape = [getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)]
    processor = getattr(subject.processor, "image_processor", subject.processor)
    if "pixel_values" in getattr(processor, "model_input_names", ()):
        blank = torch.zeros(shape, dtype=torch.uint8)
        shape = processor(images=blank, return_tensors="pt")["pixel_values"].shape[-3:]
    return noise(subject.model, count, *shape)
