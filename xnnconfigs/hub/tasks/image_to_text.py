"""Vision encoder-decoders, which read or describe a picture."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import decoding, generating, seq2seq
from xnnconfigs.hub.decoders.seq2seq import MOST_SAMPLES, EncoderSource
from xnnconfigs.hub.running.seq2seq import Captioner
from xnnconfigs.hub.task import Accepted, Blueprint, Subject, text_limits

_CLASS = "VisionEncoderDecoderModel"


class ImageToText:
    name = "image-to-text"
    loaded_as = Captioner

    def accepted(self, subject: Subject) -> Accepted:
        return Accepted((*decoding.HONOURS, "image_size"), ["pictures"])

    def fits(self, classes: Collection[str]) -> bool:
        return _CLASS in classes

    def loader(self, config: Any) -> str:
        return _CLASS

    def planned(self, subject: Subject) -> Blueprint:
        source = EncoderSource(
            [images.example(subject, 1)], partial(_pictures, subject), honours=("image_size",)
        )
        parts = seq2seq.build(subject, source)
        generating.add_generate(parts.plan, subject, parts)
        parts.plan.preprocessing["text"] = text_limits(parts.limits.capacity)
        parts.plan.preprocessing["image"] = images.preprocessing(subject)
        return parts.plan


def _pictures(subject: Subject, data: CalibrationData) -> Split[torch.Tensor]:
    data.require("pictures")
    pictures = data.split("pictures", stand_ins.printed_lines).at_most(*MOST_SAMPLES)
    return pictures.map(partial(images.pixels_of, subject))


TASK = ImageToText()
