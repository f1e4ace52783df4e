"""The text, pictures and sound that a quantized file is calibrated and checked on."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from xnnconfigs.core.errors import InputError, printable, warn
from xnnconfigs.core.progress import Progress, silent
from xnnconfigs.core.split import Split, spread
from xnnconfigs.hub.data import media, tables
from xnnconfigs.hub.data.media import Sound

_MOST_FILES = 256
_NAMED_FILES = 5
_NOUNS = {"texts": "text", "pictures": "pictures", "sounds": "sound"}


@dataclass
class CalibrationData:
    """What `--calibration` holds. A sound gives its waveform with `sound.at(rate)`."""

    texts: list[str] = field(default_factory=list)
    pictures: list[Image.Image] = field(default_factory=list)
    sounds: list[Sound] = field(default_factory=list)
    calls: Any = None
    """The inputs of the file's methods, as `lower` takes them."""
    wants_many: bool = False
    """Whether the quantization gains from more samples than usual, as GPTQ in 4 bits does."""
    only_measures: bool = False
    """Whether the file exists already, so that all the data can measure its loss."""
    progress: Progress = silent
    """Tells the user which step a task is at, while it turns these into calls."""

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
        are_paths = _are_paths([item for item in items if isinstance(item, str)])
        for item in items:
            found._add(Path(item) if are_paths and isinstance(item, str) else item)
        if not found.kinds:
            raise InputError(
                f"{given if is_one else 'calibration'} holds no text, pictures or sound. "
                f"We read {media.FORMATS}."
            )
        return found

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("texts", "pictures", "sounds") if getattr(self, kind)]

    def require(self, *kinds: str) -> None:
        """Raises if the data holds none of these kinds, and warns of the other kinds in it."""
        takes = " or ".join(dict.fromkeys(kinds))
        unused = [kind for kind in self.kinds if kind not in kinds]
        if unused and unused == self.kinds:
            holds = " and ".join(unused)
            raise InputError(f"the model takes {takes}, and the calibration holds only {holds}")
        for kind in unused:
            warn(f"Skipped the {kind} ({len(getattr(self, kind))}), since the model takes {takes}.")

    def require_tokenizer(self, has_tokenizer: bool) -> None:
        if self.texts and not has_tokenizer:
            raise InputError("the model comes with no tokenizer, so it cannot read your text")

    def split(self, kind: str, stand_ins: Callable[[], list[Any]] = list) -> Split[Any]:
        """Divides the "texts", "pictures" or "sounds". Each line of a text is one sample.

        If there are none, `stand_ins()` are held out. One sample alone serves both parts.
        """
        items = passages(self.texts) if kind == "texts" else getattr(self, kind)
        if not items:
            return Split([], stand_ins(), f"synthetic {_NOUNS[kind]}", is_synthetic=True)
        if self.only_measures:
            return Split([], items, f"your {_NOUNS[kind]}")
        found = replace(Split.of(items), source=f"your {_NOUNS[kind]}")
        return found if found.held_out else replace(found, held_out=items, has_calibrated=True)

    def _add(self, item: object) -> None:
        if isinstance(item, Sound):
            self.sounds.append(item)
        elif isinstance(item, str):
            self.texts += [item] if item.strip() else []
        elif isinstance(item, Image.Image):
            self.pictures.append(media.picture(item))
        elif isinstance(item, np.ndarray):
            self._add(media.from_array(item))
        elif not isinstance(item, os.PathLike):
            raise InputError(f"calibration cannot use a {type(item).__name__}")
        else:
            path, columns = _with_columns(Path(item))
            for file in _files_in(path) if path.is_dir() else [path]:
                self._add(media.read(file, columns))


def _with_columns(path: Path) -> tuple[Path, list[str]]:
    """Splits `reviews.csv:title,body`, unless a file has that very name."""
    name, colon, columns = str(path).rpartition(":")
    if not colon or os.path.exists(path) or not os.path.exists(name):
        return path, []
    if Path(name).is_file() and Path(name).suffix.lower() not in tables.SUFFIXES:
        raise InputError(f"{name} is no CSV or JSON file, so it has no columns")
    return Path(name), columns.split(",")


def _are_paths(strings: list[str]) -> bool:
    """A sentence may happen to name a file, so all of them must look like paths."""

    def names_columns(text: str) -> bool:
        return os.path.isfile(name := text.rpartition(":")[0]) and name.lower().endswith(
            tables.SUFFIXES
        )

    def looks_so(text: str) -> bool:
        has_suffix = "\n" not in text and media.kind_of(Path(text)) is not None
        return (
            os.path.exists(text)
            or names_columns(text)
            or (has_suffix and (" " not in text or os.sep in text))
        )

    return all(map(looks_so, strings))


def _files_in(folder: Path) -> list[Path]:
    """Those that we read, spread over all of them. Hidden ones are no data."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]
    if skipped := [str(path.relative_to(folder)) for path in files if not media.kind_of(path)]:
        names = ", ".join(skipped[:_NAMED_FILES]) + " and more" * (len(skipped) > _NAMED_FILES)
        said = f"Skipped {len(skipped)} of {len(files)} files in {folder}: {names}."
        warn(printable(f"{said} We read {media.FORMATS}."))
    known = [path for path in files if media.kind_of(path)]
    return spread(known, _MOST_FILES)


def passages(texts: Iterable[str]) -> list[str]:
    """For a model that reads one sentence or paragraph at a time."""
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]
