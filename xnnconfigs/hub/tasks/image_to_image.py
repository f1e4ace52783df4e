"""Super-resolution and restoration, for pictures of one size."""

from dataclasses import replace

from xnnconfigs.hub.data import images
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_RESTORE = """
import numpy, PIL.Image
# The file takes {width} x {height} pixels, so a picture is cut into tiles of that size.
pixels = processor(images=image, do_pad=False, return_tensors="pt")["pixel_values"]
rows, columns = pixels.shape[2:]
pixels = torch.nn.functional.pad(pixels, (0, -columns % {width}, 0, -rows % {height}), "replicate")
forward = program.load_method("forward")
strips = [[forward.execute([tile.contiguous()])[0].clone() for tile in strip.split({width}, 3)]
    for strip in pixels.split({height}, 2)]
whole = torch.cat([torch.cat(strip, 3) for strip in strips], 2)
scale = whole.shape[2] // pixels.shape[2]
reconstruction = whole[:, :, : rows * scale, : columns * scale]
levels = (reconstruction[0].clamp(0, 1) * 255).round().byte()
result = PIL.Image.fromarray(numpy.asarray(levels.permute(1, 2, 0).squeeze(2)))"""


def planned(subject: Subject) -> Blueprint:
    size = subject.sizes.image_size or images.named_size(subject)  # Its processor does not resize.
    subject = replace(subject, sizes=replace(subject.sizes, image_size=size))
    plan = encoder.whole_model(subject, modalities.pictures(subject, usual_batch=1))
    plan.usage = usage.load(subject) + _RESTORE.format(height=size[0], width=size[1])
    return plan


TASK = AutoTask("image-to-image", "ImageToImage", "IMAGE_TO_IMAGE", planned)
