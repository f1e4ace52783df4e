"""Reads one text, picture or sound, from a file or from memory."""

import json
import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from PIL import Image, ImageOps
from transformers.audio_utils import load_audio
from transformers.image_utils import load_image

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import tables

_SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
_NO_PICTURES = {".pdf", ".h5", ".bin", ".mpg"}  # Pillow lists them, and cannot decode them.
_MOST_CHANNELS = 8
FORMATS = (
    "text (.txt, .md, .csv, .json, .jsonl and other text/*), pictures (.jpg, .png, .webp and "
    f"what else Pillow reads) and sound ({', '.join(_SOUNDS)})"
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
Picture = str | os.PathLike[str] | Image.Image | np.ndarray
Audio = str | os.PathLike[str] | np.ndarray | torch.Tensor


def kind_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in Image.registered_extensions().keys() - _NO_PICTURES:
        return "pictures"
    if suffix in _SOUNDS:
        return "sounds"
    is_text = (mimetypes.guess_type(path)[0] or "").startswith("text/")
    return "texts" if is_text or suffix in (".md", ".rst", ".raw", *tables.SUFFIXES) else None


def read(path: Path, columns: Sequence[str] = ()) -> Item:
    """Reads a file by its suffix. `columns` are the user's choice from a table."""
    if kind_of(path) == "pictures":
        return picture_from(path)
    if kind_of(path) == "sounds":
        return sound_from(path)
    text = _decoded(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return "\n".join(tables.texts_in(path, text, columns))
    return text


def _decoded(path: Path) -> str:
    with _reading(path):
        data = path.read_bytes()
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode(json.detect_encoding(data))):
            return re.sub(r"\r\n?", "\n", text)
    raise InputError(
        f"{path} is not UTF-8 or UTF-16 text, and a guessed encoding would misread it. If it is "
        f"text, save it as UTF-8. We read {FORMATS}."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        path.stat()
        yield
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from error


def picture_from(given: Picture) -> Image.Image:
    """Returns an upright RGB picture from a path, a PIL image or an array of uint8."""
    if isinstance(given, str | os.PathLike):
        with _reading(Path(given)), Image.open(given) as opened:
            return picture(opened)
    if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.ndim in (2, 3):
        return picture(Image.fromarray(given))
    if not isinstance(given, Image.Image):
        raise InputError("A picture is a path, a PIL image or an array of uint8.")
    return picture(given)


def sound_from(given: Audio) -> Sound:
    """Takes a path, or an array at the model's rate. A file is decoded once that rate is known."""
    if isinstance(given, str | os.PathLike):
        with _reading(Path(given)):
            if not soundfile.info(given).frames:
                raise InputError(f"{given} holds no sound")
        return Sound(Path(given))
    found = from_array(np.asarray(given))
    if not isinstance(found, Sound):
        raise InputError("A sound is a path, or an array with one or two axes.")
    return found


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
