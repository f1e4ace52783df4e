"""Vision encoder-decoders, which read or describe a picture."""

from collections.abc import Collection
from functools import partial
from typing import Any

from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.decoders import decoding, greedy, seq2seq
from xnnconfigs.hub.decoders.seq2seq import Items, Source
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Subject

_CLASS = "VisionEncoderDecoderModel"
_READ = """
cross = encode(inputs["pixel_values"])
# A model that takes a task, as Donut does, starts with the tokens of that prompt instead.
ids = generate([{start}], cross)"""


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
        read = _READ.format(start=decoding.start_token(subject.model))
        code = greedy.search(subject) + usage.pixels(subject) + read + greedy.ANSWER
        return seq2seq.planned(subject, source, code)


def _pictures(subject: Subject, data: CalibrationData) -> Items:
    data.require("pictures")
    seen, unseen = data.split("pictures")
    return Items(
        "your pictures" if seen else "synthetic pictures",
        seen,
        unseen or stand_ins.printed_lines(),
        partial(images.pixels_of, subject),
        is_synthetic=not seen,
        has_calibrated=data.has_one("pictures"),
    )


TASK = ImageToText()
