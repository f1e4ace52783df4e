"""What `xnnconfigs run` does with a loaded model."""

import inspect
import json
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from PIL import Image

from xnnconfigs.core.errors import InputError, flag, printable
from xnnconfigs.core.files import check_writable, write_atomically
from xnnconfigs.hub.data import media
from xnnconfigs.hub.running.chat import Message, TextGenerator
from xnnconfigs.hub.running.model import LoadedModel
from xnnconfigs.tools.console import print_json, print_lines

_ARGUMENTS = {"pictures": "image", "sounds": "audio"}
_SHOWN_NUMBERS = 8


@dataclass(frozen=True)
class Invocation:
    """The arguments of one call of a loaded model."""

    texts: list[Any]
    named: dict[str, Any]

    @classmethod
    def of(cls, model: LoadedModel, words: Sequence[str], settings: dict[str, Any]) -> "Invocation":
        """A word is a picture or a sound if it has such a suffix, and the model can take one."""
        parameters, task = inspect.signature(model.__call__).parameters, model.manifest.task
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for unused in settings.keys() - parameters.keys() if not takes_any else ():
            raise InputError(f"{flag(unused)} does not apply to the task {task}.")
        texts, named = [], dict(settings)
        only = next((name for name in list(parameters)[:1] if name in _ARGUMENTS.values()), None)
        for word in words:
            name = only or _ARGUMENTS.get(media.kind_of(Path(word)) or "")
            is_taken = name in parameters or takes_any
            if not name or not (os.path.isfile(word) or only or (is_taken and " " not in word)):
                texts.append(word)
            elif not is_taken or name in named:
                raise InputError(
                    f"The task {task} takes no {'second ' * is_taken}{name}, as {word} is."
                )
            else:
                named[name] = word
        return cls([texts] if texts and model.takes_list else list(texts), named)

    def check(self, model: LoadedModel) -> None:
        try:
            inspect.signature(model.__call__).bind(*self.texts, **self.named)
        except TypeError as error:
            hint = " Put a text of several words in quotes." * (len(self.texts) > 1)
            raise InputError(
                f"These inputs do not suit the task {model.manifest.task}: {error}.{hint}"
            ) from error


def answer(model: LoadedModel, call: Invocation, output: Path | None, as_json: bool) -> None:
    is_generator = isinstance(model, TextGenerator)
    if output:
        check_writable(
            output, *(Path(call.named[n]) for n in _ARGUMENTS.values() if n in call.named)
        )
    if isinstance(model, TextGenerator) and not (call.texts or "image" in call.named):
        if as_json or output:
            raise InputError(
                "--json and --output need a prompt, since a chat has no single result."
            )
        _chat(model, call)
        return
    call.check(model)
    if is_generator and not (as_json or output):
        _print_as_it_comes(model.stream(*call.texts, **call.named))  # type: ignore[attr-defined]
        return
    result = model(*call.texts, **call.named)
    saver = _Saver(output, as_json)
    data = saver.plain(result)
    if output and not saver.written:
        text = result if isinstance(result, str) else json.dumps(_Saver(None, True).plain(result))
        write_atomically(output, lambda file: file.write(f"{text}\n".encode()))
    if as_json:
        print_json(result=data)
    elif isinstance(data, str):
        _print_as_it_comes([data])
    else:
        print_lines(_line(row) for row in (data if isinstance(data, list) else [data]))


def _chat(model: TextGenerator, call: Invocation) -> None:
    """Each turn sends the whole chat. The file's prefix cache skips what it has seen."""
    chat: list[Message] = []
    is_person = sys.stdin.isatty()
    if is_person:
        print("Type a message. /new starts a new chat, and Ctrl-D ends it.", file=sys.stderr)
    while True:
        print("> " * is_person, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if (text := line.strip()) in ("", "/new"):
            chat = [] if text else chat
            continue
        turn = [*chat, {"role": "user", "content": text}]
        try:
            pieces = model.stream(turn if model.has_chat_template else text, **call.named)
        except InputError as error:
            if not is_person:
                raise
            print(printable(f"{error} /new starts a new chat."), file=sys.stderr)
            continue
        chat = [*turn, {"role": "assistant", "content": _print_as_it_comes(pieces)}]


def _print_as_it_comes(pieces: Iterable[str]) -> str:
    """A model's text must not steer the terminal, but it keeps its lines, spaces and emoji."""
    whole = ""
    for piece in pieces:
        whole += piece
        shown = (
            printable(c) if unicodedata.category(c) == "Cc" and c not in "\n\t" else c
            for c in piece
        )
        print("".join(shown), end="", flush=True)
    print(flush=True)
    return whole


def _line(row: Any) -> str:
    if not isinstance(row, dict):
        return row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)
    return "  ".join(
        f"{name}: {f'{x:.4f}' if isinstance(x, float) else x}" for name, x in row.items()
    )


class _Saver:
    """Turns a result into plain data. Its pictures and sound go into files, if there is a path."""

    def __init__(self, output: Path | None, keeps_all_numbers: bool) -> None:
        self._output, self._keeps_all_numbers = output, keeps_all_numbers
        self.written: list[Path] = []

    def plain(self, value: Any) -> Any:
        if isinstance(value, Image.Image):
            formats = Image.registered_extensions()
            return self._saved(f"a picture of {value.width} x {value.height}", formats, value.save)
        if isinstance(value, dict) and {"audio", "sampling_rate"} <= value.keys():
            sound, rate = value["audio"], value["sampling_rate"]
            formats = {f".{name.lower()}": name for name in soundfile.available_formats()}
            write = partial(soundfile.write, data=sound, samplerate=rate)
            return self._saved(f"{len(sound) / rate:.1f} s of sound", formats, write)
        if isinstance(value, dict):
            return {name: self.plain(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(each) for each in value]
        if not isinstance(value, torch.Tensor | np.ndarray):
            return value
        if self._keeps_all_numbers or len(value.flatten()) <= _SHOWN_NUMBERS:
            return value.tolist()
        first = ", ".join(f"{x:.4f}" for x in value.flatten()[:_SHOWN_NUMBERS].tolist())
        return f"{list(value.shape)} numbers: {first}, ... (--json gives all)"

    def _saved(self, about: str, formats: dict[str, str], write: Callable[..., object]) -> str:
        if not self._output:
            return f"{about} (--output saves it)"
        if (name := formats.get(self._output.suffix.lower())) is None:
            raise InputError(
                f"cannot write {about} to {self._output}: use a suffix such as .png or .wav"
            )
        number = f"-{len(self.written) + 1}" * bool(self.written)
        path = self._output.with_stem(self._output.stem + number)
        write_atomically(path, lambda file: write(file, format=name))
        self.written.append(path)
        return str(path)
