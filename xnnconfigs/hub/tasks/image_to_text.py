"""Vision encoder-decoders, which read or describe a picture."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import generating, seq2seq
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, Source
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Subject

_CLASS = "VisionEncoderDecoderModel"


class ImageToText:
    name = "image-to-text"

    def fits(self, classes: Collection[str]) -> bool:
        return _CLASS in classes

    def loader(self, config: Any) -> str:
        return _CLASS

    def planned(self, subject: Subject) -> Blueprint:
        source = Source(
            [images.example(subject, 1)], partial(_pictures, subject), honours=("image_size",)
        )
        parts = seq2seq.build(subject, source)
        generating.add_generate(parts.plan, subject, parts)
        parts.plan.usage = usage.calling('image="page.png"')
        parts.plan.preprocessing["image"] = images.preprocessing(subject)
        return parts.plan


def _pictures(subject: Subject, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("pictures")
    pictures = data.split("pictures", stand_ins.printed_lines).at_most(*MOST_SAMPLES)
    return pictures.map(partial(images.pixels_of, subject))


TASK = ImageToText()
