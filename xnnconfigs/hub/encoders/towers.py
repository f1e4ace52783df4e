"""How an image-text model's vision tower takes pictures of one fixed size."""

import inspect
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import images
from xnnconfigs.hub.task import Model, Subject

_USUAL_TOKENS = 256


class Tower(Protocol):
    def arguments(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the model's processor would make of [images, channels, height, width]."""

    def features(self, model: Model, pixels: torch.Tensor) -> torch.Tensor:
        """[1, the tokens of all images, width]."""


def _in_one_row(found: Any) -> torch.Tensor:
    features = found if isinstance(found, torch.Tensor) else torch.cat(list(found))
    return features.reshape(1, -1, features.shape[-1])


@dataclass(frozen=True)
class Pixels:
    by_sample: bool  # The model wants [samples, images, ...].

    def arguments(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"pixel_values": pixels[None] if self.by_sample else pixels}

    def features(self, model: Model, pixels: torch.Tensor) -> torch.Tensor:
        found = model.get_image_features(self.arguments(pixels)["pixel_values"])
        return _in_one_row(found.pooler_output)


@dataclass(frozen=True)
class Patches:
    """It takes a row of patches, and where they lie. The file cuts one picture into those."""

    side: int  # Of a patch.
    pooled: int  # The patches along each side of a token.
    takes_positions: bool  # Of each patch, and not the shape of their grid.

    def arguments(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        rows, columns = pixels.shape[2] // self.side, pixels.shape[3] // self.side
        grid = pixels.reshape(-1, rows, self.side, columns, self.side)
        found = {"pixel_values": grid.permute(1, 3, 2, 4, 0).reshape(1, rows * columns, -1)}
        if self.takes_positions:
            places = [[column, row] for row in range(rows) for column in range(columns)]
            return found | {"image_position_ids": torch.tensor([places])}
        mask = torch.ones(1, rows * columns, dtype=torch.long)
        shapes = torch.tensor([[rows, columns]])
        return found | {"spatial_shapes": shapes, "pixel_attention_mask": mask}

    def features(self, model: Model, pixels: torch.Tensor) -> torch.Tensor:
        (found,) = model.get_image_features(**self.arguments(pixels)).pooler_output
        count = pixels.shape[2] * pixels.shape[3] // (self.side * self.pooled) ** 2
        return found.index_select(0, torch.arange(count))[None]  # Its number is from the data.


def fitted(subject: Subject) -> tuple[Tower, Subject]:
    """With the image size, if the processor would choose one for each picture."""
    model = subject.model
    names = inspect.signature(getattr(model, "get_image_features", lambda: None)).parameters
    if "spatial_shapes" in names or "image_position_ids" in names:
        return _patches(subject, "image_position_ids" in names)
    for tower in (Pixels(by_sample=False), Pixels(by_sample=True)):  # No signature says which.
        with suppress(ValueError, RuntimeError, TypeError, AttributeError):
            tower.features(model, images.example(subject, 1))
            return tower, subject
    raise InputError("its vision tower takes no pictures of one fixed size, or not of this one")


def _patches(subject: Subject, takes_positions: bool) -> tuple[Tower, Subject]:
    config, vision = subject.model.config, subject.model.config.vision_config
    pooled = getattr(vision, "pooling_kernel_size", None) or config.downsample_factor
    unit, processor = vision.patch_size * pooled, images.processor_of(subject)
    named = (getattr(processor, name, None) for name in ("max_soft_tokens", "max_image_tokens"))
    native = getattr(vision, "num_patches", 0) // pooled**2
    side = unit * math.isqrt(next(filter(None, named), native or _USUAL_TOKENS))
    size = subject.sizes.image_size or (side, side)
    if size[0] % unit or size[1] % unit:
        raise InputError(f"a token covers {unit} x {unit} pixels, so --image-size takes multiples")
    if (subject.sizes.batch or 1) > 1:
        raise InputError("its vision tower takes one picture in each call, so --batch must be 1")
    sizes = replace(subject.sizes, image_size=size, batch=1)
    return Patches(vision.patch_size, pooled, takes_positions), replace(subject, sizes=sizes)
