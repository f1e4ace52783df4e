"""What an exported file says about itself. docs/hub.md describes the JSON."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from xnnconfigs.core.errors import InputError
from xnnconfigs.core.version import VERSION
from xnnconfigs.runtime import signature
from xnnconfigs.runtime.loading import load_program
from xnnconfigs.runtime.signature import Signature

METHOD = "get_manifest"
FORMAT_VERSION = 1
_ROOM_FOR_THE_LOSS = 512
_SHOWN_LABELS = 5


@dataclass(frozen=True)
class Manifest:
    """The description that `export` stores in a file."""

    task: str
    checkpoint: str | None = None
    """The model's name on the hub, or the name of its folder without the path."""
    is_local: bool = False
    revision: str | None = None
    version: str = VERSION
    """Of xnnconfigs."""
    options: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Signature] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    preprocessing: dict[str, Any] = field(default_factory=dict)
    processor_class: str | None = None
    processor_files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file of the tokenizer or processor."""
    weights: str | None = None
    """The name of the .ptd, if the weights are in one."""
    loss: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, text: object) -> "Manifest | None":
        """Returns None if the text is no manifest, as another tool's `get_manifest` may be."""
        try:
            entries = json.loads(str(text))
            version, _ = entries["format_version"], entries["task"]
        except (ValueError, TypeError, KeyError):
            return None
        if version != FORMAT_VERSION:
            raise InputError(f"The manifest has format {version}. Upgrade xnnconfigs to read it.")
        known = {each.name: entries[each.name] for each in fields(cls) if each.name in entries}
        known["methods"] = signature.from_dict(entries.get("methods", {}))
        return cls(**known)

    def weights_of(self, program: Path, given: Path | None) -> Path | None:
        """Returns the .ptd that the user gave, or else the one beside the file."""
        if given and not self.weights:
            raise InputError(f"{program} holds its own weights, so it takes no .ptd.")
        path = given or (program.with_name(Path(self.weights).name) if self.weights else None)
        if path and not path.is_file():
            raise InputError(f"{program} needs its weights, and {path} is missing.")
        return path

    def to_dict(self) -> dict[str, Any]:
        methods = signature.to_dict(self.methods)
        return {"format_version": FORMAT_VERSION, **vars(self), "methods": methods}

    def to_json(self) -> str:
        """Its length does not depend on the loss, which is filled in after the file is checked."""
        rest = {name: value for name, value in self.to_dict().items() if name != "loss"}
        loss = json.dumps(self.loss).ljust(_ROOM_FOR_THE_LOSS)
        return f'{json.dumps(rest)[:-1]}, "loss": {loss}}}'

    @property
    def lines(self) -> list[str]:
        """The summary that `inspect` prints."""
        checkpoint = self.checkpoint or "a model in memory"
        found = [
            f"task: {self.task}",
            f"checkpoint: {checkpoint}" + f", revision {self.revision}" * bool(self.revision),
            f"exported by xnnconfigs {self.version} with {_listed(self.options) or 'the defaults'}",
        ]
        if self.labels:
            more = ", ..." * (len(self.labels) > _SHOWN_LABELS)
            found.append(
                f"{len(self.labels)} labels: {', '.join(self.labels[:_SHOWN_LABELS])}{more}"
            )
        for kind, settings in self.preprocessing.items():
            found.append(f"{kind}: {_listed(settings) if isinstance(settings, dict) else settings}")
        found += [f"weights: in {self.weights}"] * bool(self.weights)
        return [*found, f"loss: {_listed(self.loss or {}) or 'none, since the file is exact'}"]


def path_beside(program: Path) -> Path:
    return program.with_name(f"{program.stem}.manifest.json")


def _listed(settings: dict[str, Any]) -> str:
    """It leaves out what is empty, and counts long tables."""

    def shown(value: Any) -> str:
        is_long = isinstance(value, dict | list) and len(value) > _SHOWN_LABELS
        return f"({len(value)} entries)" if is_long else json.dumps(value, ensure_ascii=False)

    return ", ".join(f"{name}={shown(x)}" for name, x in settings.items() if x is not None)


def of_file(path: Path) -> Manifest | None:
    """Asks the runtime for it, and so reads none of the weights."""
    program = load_program(path)
    method = program.load_method(METHOD) if METHOD in program.method_names else None
    return Manifest.from_json(method.execute([])[0]) if method else None
