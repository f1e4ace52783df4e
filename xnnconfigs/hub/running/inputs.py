"""Turns a user's text, picture or sound into a file's inputs, as its manifest says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import media
from xnnconfigs.hub.data.images import Levels
from xnnconfigs.hub.processors import feature_extractor_of, image_processor_of
from xnnconfigs.hub.running.model import LoadedModel


def tokenized(model: LoadedModel, text: str, pair: str | None = None, **settings: Any) -> Any:
    """Cuts a text only where the checkpoint's own library does. Any other excess is an error."""
    if not isinstance(text, str):
        raise InputError(f"The model takes a text, not a {type(text).__name__}.")
    limits = model.manifest.preprocessing["text"]
    cut = {"truncation": bool(limits["truncate_at"]), "max_length": limits["truncate_at"]}
    found = model.tokenizer(
        text,
        pair,
        return_attention_mask=True,
        return_token_type_ids=True,
        return_tensors="pt",
        verbose=False,
        **cut | settings,
    )
    require_room("The text", found["input_ids"].shape[1], limits["max_tokens"])
    return found


def require_room(what: str, count: int, capacity: int) -> None:
    if not count:
        raise InputError(f"{what} has no tokens.")
    if count > capacity:
        raise InputError(
            f"{what} has {count} tokens, and the file's input_ids take at most {capacity}. "
            "Shorten it, or export with a larger --capacity."
        )


def pixels(model: LoadedModel, picture: Image.Image) -> torch.Tensor:
    """Returns the processor's pixels. If the file has another fixed size, they get that size."""
    limits, processor = model.manifest.preprocessing["image"], image_processor_of(model.processor)
    size = limits["width"], limits["height"]
    given = picture if limits["channels"] == 3 else picture.convert("L")
    if processor:
        found = processor(images=given, return_tensors="pt")["pixel_values"]
        if limits["varies"] or found.shape[2:] == size[::-1]:
            return found
    if processor and not hasattr(processor, "data_config"):  # timm's always resizes.
        steps = [
            name
            for name in ("do_resize", "do_center_crop", "do_pad")
            if getattr(processor, name, None)
        ]
        given = given.resize(size, Image.Resampling.BILINEAR)
        return processor(images=given, return_tensors="pt", **dict.fromkeys(steps, False))[
            "pixel_values"
        ]
    return leveled(
        limits, picture if limits["varies"] else picture.resize(size, Image.Resampling.BILINEAR)
    )


def leveled(limits: Mapping[str, Any], picture: Image.Image) -> torch.Tensor:
    """Returns pixels by the manifest's own numbers, without a processor."""
    levels = Levels(limits["scale"], tuple(limits["mean"]), tuple(limits["deviation"]))
    return levels.applied(picture)[:, torch.arange(limits["channels"]) % 3]


def samples(model: LoadedModel, audio: media.Audio) -> np.ndarray:
    rate = model.manifest.preprocessing["audio"]["sampling_rate"]
    return np.ascontiguousarray(media.sound_from(audio).at(rate), np.float32)


def features(model: LoadedModel, audio: media.Audio) -> Mapping[str, torch.Tensor]:
    """Returns what the feature extractor makes of a sound that the model hears at once."""
    limits, sound = model.manifest.preprocessing["audio"], samples(model, audio)
    rate, extractor = limits["sampling_rate"], feature_extractor_of(model.processor)
    if len(sound) > limits["max_length"] and not limits["is_cut"]:
        raise InputError(
            f"The sound lasts {len(sound) / rate:.1f} s, and the file's {limits['input']} take at "
            f"most {limits['max_length'] / rate:g} s. Split it, or export with more --seconds."
        )
    if extractor is not None:
        return extractor(sound, sampling_rate=rate, return_tensors="pt")
    if limits["input"] != "input_values":
        raise InputError("The model came with no feature extractor. Give its features to `run`.")
    return {"input_values": torch.tensor(sound)[None]}
