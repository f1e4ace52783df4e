"""The pixels that a vision model takes."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from xnnconfigs.hub.processors import image_processor_of
from xnnconfigs.hub.task import Subject, noise

_SIDE = 224
_SHAPES_OF_PICTURES = (640, 480), (512, 512), (400, 1000)  # The last is taller than a screen.


def processor_of(subject: Subject) -> Any:
    return image_processor_of(subject.processor)


def _vision_config(subject: Subject) -> Any:
    config = subject.model.config
    return getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config


def _named_side(config: Any) -> Any:
    backbone = getattr(config, "backbone_config", None)
    return getattr(config, "image_size", None) or getattr(backbone, "image_size", None)


def named_size(subject: Subject) -> tuple[int, int]:
    side = _named_side(_vision_config(subject)) or _SIDE
    return (side, side) if isinstance(side, int) else (side[0], side[1])


def shape_of(subject: Subject) -> list[int]:
    """The user's size, or that which the processor makes, or else that which the config names."""
    config = _vision_config(subject)
    shape = [getattr(config, "num_channels", 3), *named_size(subject)]
    if timm := getattr(config, "pretrained_cfg", None):
        shape = list(timm["input_size"])
    if processor := processor_of(subject):
        blank = Image.new("RGB" if shape[0] == 3 else "L", (shape[2], shape[1]))
        pixels = _processed(processor, blank)
        shape = list(pixels.shape[1:]) if pixels is not None else shape
    return [shape[0], *(subject.sizes.image_size or shape[1:])]


def _processed(processor: Any, picture: Image.Image) -> torch.Tensor | None:
    """[1, channels, height, width]. None if the processor makes a row of patches."""
    is_for_boxes = hasattr(processor, "post_process_pose_estimation")
    boxes = {"boxes": [[[0, 0, *picture.size]]]} if is_for_boxes else {}
    pixels = processor(images=picture, **boxes, return_tensors="pt")["pixel_values"]
    if pixels.dim() < 4:
        return None
    return pixels.reshape(-1, *pixels.shape[-3:])[-1:]  # Tiles come before the whole image.


@dataclass(frozen=True)
class Levels:
    """How a processor turns bytes into floats: (byte * scale - mean) / deviation."""

    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.5,)
    deviation: tuple[float, ...] = (0.5,)

    @classmethod
    def of(cls, processor: Any) -> "Levels":
        if processor is None:
            return cls()
        scale = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1.0
        if not getattr(processor, "do_normalize", False):
            return cls(scale, (0.0,), (1.0,))
        given = processor.image_mean, processor.image_std
        mean, deviation = (tuple(np.atleast_1d(each).tolist()) for each in given)
        return cls(scale, mean, deviation)

    def applied(self, picture: Image.Image) -> torch.Tensor:
        pixels = (np.asarray(picture) * self.scale - self.mean) / self.deviation
        return torch.tensor(pixels).permute(2, 0, 1)[None].float()


def has_no_size(subject: Subject) -> bool:
    """Whether nothing says how large its images are."""
    config = _vision_config(subject)
    is_named = _named_side(config) or getattr(config, "pretrained_cfg", None)
    return not (is_named or subject.sizes.image_size or processor_of(subject))


def example(subject: Subject, count: int) -> torch.Tensor:
    return noise(subject.model, count, *shape_of(subject))


def varying_sizes(subject: Subject) -> list[tuple[int, int]]:
    """Returns the sizes of a wide, a square and a tall picture, if the processor varies them."""
    processor = processor_of(subject)
    if not processor or subject.sizes.image_size:
        return []
    mode = "RGB" if shape_of(subject)[0] == 3 else "L"
    made = (_processed(processor, Image.new(mode, size)) for size in _SHAPES_OF_PICTURES)
    sizes = [(pixels.shape[2], pixels.shape[3]) for pixels in made if pixels is not None]
    return sizes if len(set(sizes)) > 1 and getattr(processor, "do_resize", True) else []


def pixels_of(subject: Subject, picture: Image.Image, largest: int = 0) -> torch.Tensor:
    """Returns one picture in the file's size. Sides up to `largest` stay as the processor's."""
    (channels, *size), processor = shape_of(subject), processor_of(subject)
    given = picture if channels == 3 else picture.convert("L")
    if processor and subject.sizes.image_size and not getattr(processor, "do_resize", True):
        given = given.resize(size[::-1])
    pixels = _processed(processor, given) if processor else None
    if pixels is None:
        pixels = Levels.of(processor).applied(picture)[:, torch.arange(channels) % 3]
    if list(pixels.shape[2:]) != size and max(pixels.shape[2:]) > largest:
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return pixels.to(subject.model.dtype).contiguous()


def preprocessing(subject: Subject, varies: bool = False) -> dict[str, Any]:
    """Says how a picture becomes the file's pixels."""
    channels, height, width = shape_of(subject)
    processor = processor_of(subject)
    if timm := getattr(processor, "data_config", None):
        levels = Levels(1 / 255, tuple(timm["mean"]), tuple(timm["std"]))
    else:
        levels = Levels.of(processor)
    return {
        "channels": channels,
        "height": height,
        "width": width,
        "varies": varies,
        **asdict(levels),
    }
