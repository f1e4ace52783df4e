"""Reads one text, picture or sound, from a file or from memory."""

import json
import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer
import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps
from transformers.audio_utils import load_audio
from transformers.image_utils import load_image

from xnnconfigs.core.errors import InputError

_SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
_NO_PICTURES = {".pdf", ".h5", ".bin", ".mpg"}  # Pillow lists them, and cannot decode them.
_JSON = (".jsonl", ".ndjson")
_MOST_CHANNELS = 8
FORMATS = (
    "text (.txt, .md, .csv, .jsonl and other text/*), pictures (.jpg, .png, .webp and what else "
    f"Pillow reads) and sound ({', '.join(_SOUNDS)})"
)


@dataclass(frozen=True)
class Sound:
    source: np.ndarray | Path  # An array has one channel.
    rate: int | None = None  # Of an array. None is the one that the model takes.

    def at(self, rate: int) -> np.ndarray:
        if isinstance(self.source, Path):
            return load_audio(str(self.source.resolve()), rate, backend="soundfile")
        return soxr.resample(self.source, self.rate or rate, rate)


Item = str | Image.Image | Sound


def kind_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in Image.registered_extensions().keys() - _NO_PICTURES:
        return "pictures"
    if suffix in _SOUNDS:
        return "sounds"
    is_text = (mimetypes.guess_type(path)[0] or "").startswith("text/")
    return "texts" if is_text or suffix in (".md", ".rst", ".raw", *_JSON) else None


def read(path: Path) -> Item:
    try:
        if kind_of(path) == "pictures":
            with Image.open(path) as opened:
                return picture(opened)
        if kind_of(path) == "sounds":
            soundfile.info(path)  # It is decoded once the model's rate is known.
            return Sound(path)
        found = charset_normalizer.from_path(path).best()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from error
    if found is None:
        raise InputError(f"{path} is no text, picture or sound. We read {FORMATS}.")
    text = str(found).replace("\r\n", "\n")
    return "\n".join(_records(path, text)) if path.suffix.lower() in _JSON else text


def picture(given: Image.Image) -> Image.Image:
    if given.mode.startswith("I"):  # Pillow's conversion clips 16 bits to 8.
        levels = np.asarray(ImageOps.exif_transpose(given))
        is_wide = given.mode != "I" or levels.max() > 255
        given = Image.fromarray((levels / 257 if is_wide else levels).round().astype(np.uint8))
    return load_image(given)


def from_array(array: np.ndarray) -> Item:
    """Three axes make a picture. Sound has its channels on either axis, and may be integers."""
    if array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] in (3, 4):
        return picture(Image.fromarray(array))
    is_sound = array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= _MOST_CHANNELS)
    if not is_sound or not array.size or array.dtype.kind not in "iuf":
        raise InputError(
            f"an array of {array.dtype} and shape {list(array.shape)} is neither sound, nor a "
            "picture of uint8 with its colours last"
        )
    samples = array.astype(np.float64)
    if array.dtype.kind != "f":
        half = 2.0 ** (8 * array.dtype.itemsize - 1)
        samples = samples / half - (array.dtype.kind == "u")
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    return Sound(samples.astype(np.float32))


def _records(path: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from _strings(json.loads(line)) if line.strip() else ()
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} of {path} is no JSON: {error.msg}") from error


def _strings(record: object) -> Iterator[str]:
    """Its text, its messages' contents, or else all of its strings."""
    if isinstance(record, str):
        yield record
    elif isinstance(record, dict):
        known = [key for key in ("text", "content", "messages") if record.get(key)]
        yield from _strings([record[key] for key in known[:1] or record])
    elif isinstance(record, list):
        for each in record:
            yield from _strings(each)
