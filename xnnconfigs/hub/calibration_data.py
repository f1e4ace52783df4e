"""The text, pictures and sound that a quantized file is calibrated and checked on."""

import mimetypes
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import torch
from PIL import Image, ImageOps

from xnnconfigs.core.errors import InputError
from xnnconfigs.quantization.samples import held_out

_MOST_FILES = 256
_STAND_INS = 4


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # Of one channel.
    rate: int | None = None  # None is the one that the model takes.

    def at(self, rate: int) -> np.ndarray:
        import soxr

        return soxr.resample(self.samples, self.rate or rate, rate)


@dataclass
class CalibrationData:
    texts: list[str] = field(default_factory=list)
    pictures: list[Image.Image] = field(default_factory=list)
    sounds: list[Sound] = field(default_factory=list)
    calls: Any = None
    """The inputs of the file's methods, as `lower` takes them."""

    @classmethod
    def of(cls, given: Any) -> "CalibrationData":
        """From a file or folder, or from a list of texts, PIL images, arrays of sound, or paths."""
        found = cls()
        if given is None or isinstance(given, Mapping):
            return cls(calls=given)
        is_one = isinstance(given, str | os.PathLike)
        if not is_one and not isinstance(given, Iterable):
            raise InputError(f"calibration takes a path or a list, not a {type(given).__name__}")
        items = [Path(given)] if is_one else list(given)
        if any(isinstance(item, torch.Tensor | tuple | list | Mapping) for item in items):
            return cls(calls=items)
        for item in items:
            found._add(item)
        if not (found.texts or found.pictures or found.sounds):
            raise InputError(
                f"{given if is_one else 'calibration'} holds no text, pictures or sound"
            )
        return found

    def require(self, *kinds: str) -> None:
        """Data of which the model takes nothing is a slip."""
        given = [kind for kind in ("texts", "pictures", "sounds") if getattr(self, kind)]
        if given and not set(given) & set(kinds):
            takes, holds = " or ".join(kinds), " and ".join(given)
            raise InputError(f"the model takes {takes}, and the calibration holds only {holds}")

    def _add(self, item: object) -> None:
        if isinstance(item, Sound):
            self.sounds.append(item)
        elif isinstance(item, str):
            self.texts += [item] if item.strip() else []
        elif isinstance(item, Image.Image):
            self.pictures.append(item.convert("RGB"))
        elif isinstance(item, np.ndarray):
            self.sounds.append(Sound(item.astype(np.float32).reshape(len(item), -1).mean(1)))
        elif not isinstance(item, os.PathLike):
            raise InputError(f"calibration cannot use a {type(item).__name__}")
        elif (path := Path(item)).is_dir():
            listed = (each for each in sorted(path.rglob("*")) if each.is_file() and _kind_of(each))
            files = [f for f in listed if not any(p[0] == "." for p in f.relative_to(path).parts)]
            for file in files[:: -(-len(files) // _MOST_FILES) or 1]:
                self._add(_contents(file))
        else:
            self._add(_contents(path))

    def split(self, kind: str) -> tuple[list[Any], list[Any]]:
        """Those for calibration, and those for the check. One alone must serve both."""
        items = getattr(self, kind)
        unseen = held_out(len(items))
        seen = [item for at, item in enumerate(items) if at not in unseen]
        return seen, [items[at] for at in unseen] or items


def _kind_of(path: Path) -> str | None:
    if path.suffix.lower() in Image.registered_extensions().keys() - {
        ".pdf",
        ".h5",
        ".bin",
        ".mpg",
    }:
        return "image"
    if path.suffix.lower() in (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"):
        return "audio"
    is_text = (mimetypes.guess_type(path)[0] or "").startswith("text/")
    return "text" if is_text or path.suffix.lower() in (".md", ".rst", ".jsonl", ".raw") else None


def _contents(path: Path) -> Any:
    try:
        if _kind_of(path) == "image":
            with Image.open(path) as picture:
                return ImageOps.exif_transpose(picture).convert("RGB")
        if _kind_of(path) == "audio":
            import soundfile

            samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
            return Sound(samples.mean(1), rate)
        text = charset_normalizer.from_path(path).best()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    if text is None:
        raise InputError(f"{path} is no text, picture or sound")
    return str(text).replace("\r\n", "\n")


def passages(texts: Iterable[str]) -> list[str]:
    """For a model that reads one sentence or paragraph at a time."""
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]


def stand_in_texts() -> list[str]:
    return passages([resources.files(__package__).joinpath("passages.txt").read_text("utf-8")])


def stand_in_pictures() -> list[Image.Image]:
    """Shaded patches of all sizes that cover each other, which have a photograph's statistics."""
    generator, pictures = np.random.default_rng(0), []
    for _ in range(_STAND_INS):
        pixels = np.full((256, 256, 3), 128.0)
        for side in (256 * np.arange(1, 600) ** -0.5).astype(int):
            top, left = generator.integers(0, 257 - side, 2)
            colour = generator.uniform(20, 220) + generator.normal(0, 25, 3)
            shade = np.linspace(-12, 12, side)[:, None, None]
            pixels[top : top + side, left : left + side] = colour + shade
        pictures.append(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
    return pictures


def stand_in_sounds() -> list[Sound]:
    """Two seconds of a gliding voice-like buzz, in syllables, over a little noise."""
    generator, rate, sounds = np.random.default_rng(0), 16000, []
    time = np.arange(2 * rate) / rate
    for pitch in (120, 210):
        phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.2 * np.sin(5 * time))) / rate
        buzz = sum(np.sin(n * phase) * (1 + np.sin(n + 9 * time)) / n for n in range(1, 25))
        samples = 0.1 * buzz * np.sin(11 * time) ** 2 + generator.normal(0, 0.003, len(time))
        sounds.append(Sound(samples.astype(np.float32), rate))
    return sounds
