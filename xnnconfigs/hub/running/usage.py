"""Pieces of the Python that `export` prints, which runs the file as transformers runs the model."""

from collections.abc import Sequence

from xnnconfigs.hub.data import images
from xnnconfigs.hub.data.sounds import Listener
from xnnconfigs.hub.task import Subject

WEIGHTS = "{weights}"
"""Where the argument for a .ptd goes."""
_CALL = """\
method = program.load_method({method!r})
# A call takes at most {batch}.
batches = zip(*(inputs[name].split({batch}) for name in {inputs}))
results = [[y.clone() for y in method.execute([x.contiguous() for x in one])] for one in batches]
{outputs}, = map(torch.cat, zip(*results))"""


def load(subject: Subject) -> str:
    return f"""\
import torch, transformers
from executorch.runtime import Runtime
program = Runtime.get().load_program(path{WEIGHTS})
processor = transformers.{subject.processor_class}.from_pretrained(folder)"""


def prepared(subject: Subject, names: Sequence[str], shows_pair: bool) -> str:
    """Lines that make `inputs` of a text, an image or a sound."""
    if names[0] == "pixel_values":
        return pixels(subject)
    if names[0] != "input_ids":
        return f"{about_audio(subject)}\ninputs = {features(subject, 'audio')}"
    types = ", return_token_type_ids=True" * ("token_type_ids" in names)
    pads = ", padding=True" * bool(getattr(subject.tokenizer, "pad_token", None))
    settings = f'{pads}, truncation=True, return_attention_mask=True{types}, return_tensors="pt"'
    if shows_pair:
        about = "# `text` is a question or query, and `passage` what is read for it."
        return f"{about}\ninputs = processor(text, passage{settings})"
    return f"inputs = processor(text{settings})"


def call(method: str, inputs: Sequence[str], outputs: Sequence[str], batch: int) -> str:
    return _CALL.format(method=method, batch=batch, inputs=list(inputs), outputs=", ".join(outputs))


def about_audio(subject: Subject) -> str:
    return f"# `audio` is an array of one channel at {Listener(subject).rate} Hz."


def features(subject: Subject, sound: str, settings: str = "") -> str:
    rate = Listener(subject).rate
    return f'processor({sound}, sampling_rate={rate}{settings}, return_tensors="pt")'


def pixels(subject: Subject) -> str:
    _, height, width = images.shape_of(subject)
    processor, settings = images.processor_of(subject), ""
    keeps_ratio = "height" not in dict(getattr(processor, "size", None) or {"height": 0})
    is_cropped = getattr(processor, "do_center_crop", False)
    varies = (keeps_ratio and not is_cropped) or getattr(processor, "keep_aspect_ratio", False)
    if not (subject.sizes.image_size or varies):
        return 'inputs = processor(images=image, return_tensors="pt")'
    if timm := getattr(processor, "data_config", None):  # Its transform always resizes.
        levels = images.Levels(1 / 255, tuple(timm["mean"]), tuple(timm["std"]))
        return f'{resized(levels, height, width)}\ninputs = {{"pixel_values": pixels}}'
    settings = ", do_resize=False" + ", do_center_crop=False" * bool(is_cropped)
    image = f"image.resize(({width}, {height}), 2)"
    return f'inputs = processor(images={image}{settings}, return_tensors="pt")'


def resized(levels: images.Levels, height: int, width: int) -> str:
    """Lines that make `pixels` of an image, where its processor cannot."""
    return f"""\
import numpy, torch
levels = numpy.asarray(image.convert("RGB").resize(({width}, {height}), 2)) * {levels.scale}
levels = (levels - {levels.mean}) / {levels.deviation}
pixels = torch.tensor(levels).permute(2, 0, 1)[None].float().contiguous()"""


def calling(arguments: str) -> str:
    return f"from xnnconfigs import hub\nmodel = hub.load(path)\nprint(model({arguments}))"
