"""The pixels that a vision model takes."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from xnnconfigs.hub.plan import Subject, noise

_SIDE = 224


def processor_of(subject: Subject) -> Any:
    found = getattr(subject.processor, "image_processor", subject.processor)
    return found if "pixel_values" in getattr(found, "model_input_names", ()) else None


def _vision_config(subject: Subject) -> Any:
    return getattr(subject.model.config, "vision_config", subject.model.config)


def _named_side(config: Any) -> Any:
    backbone = getattr(config, "backbone_config", None)
    return getattr(config, "image_size", None) or getattr(backbone, "image_size", None)


def shape_of(subject: Subject) -> list[int]:
    """The user's size, or that which the processor makes, or else that which the config names."""
    config = _vision_config(subject)
    side = _named_side(config) or _SIDE
    shape = [getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)]
    if timm := getattr(config, "pretrained_cfg", None):
        shape = list(timm["input_size"])
    if processor := processor_of(subject):
        blank = Image.new("RGB" if shape[0] == 3 else "L", (shape[2], shape[1]))
        shape = list(processor(images=blank, return_tensors="pt")["pixel_values"].shape[-3:])
    return [shape[0], *(subject.sizes.image_size or shape[1:])]


def has_no_size(subject: Subject) -> bool:
    """Whether nothing says how large its images are."""
    config = _vision_config(subject)
    is_named = _named_side(config) or getattr(config, "pretrained_cfg", None)
    return not (is_named or subject.sizes.image_size or processor_of(subject))


def example(subject: Subject, count: int) -> torch.Tensor:
    return noise(subject.model, count, *shape_of(subject))


def pixels_of(subject: Subject, picture: Image.Image) -> torch.Tensor:
    """One image in the file's size."""
    (channels, *size), processor = shape_of(subject), processor_of(subject)
    if processor:
        given = picture if channels == 3 else picture.convert("L")
        pixels = processor(images=given, return_tensors="pt")["pixel_values"]
        pixels = pixels.reshape(-1, *pixels.shape[-3:])[-1:]  # Tiles come before the whole image.
    else:
        pixels = torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 127.5 - 1
        pixels = pixels[:, torch.arange(channels) % 3]
    if list(pixels.shape[2:]) != size:
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return pixels.to(subject.model.dtype).contiguous()
