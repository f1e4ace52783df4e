"""Super-resolution and restoration, for pictures of one size."""

from dataclasses import replace

from xnnconfigs.hub.data import images
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.running.pictures import Restorer
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def planned(subject: Subject) -> Blueprint:
    size = subject.sizes.image_size or images.named_size(subject)  # Its processor does not resize.
    subject = replace(subject, sizes=replace(subject.sizes, image_size=size))
    return encoder.whole_model(subject, modalities.pictures(subject, usual_batch=1))


TASK = AutoTask("image-to-image", "ImageToImage", "IMAGE_TO_IMAGE", planned, Restorer)
