"""The public API as data. At a release: python -m tests.api_surface > tests/api_surface.json"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil

import typer.main

import xnnconfigs
from xnnconfigs.tools.cli import app

_ALSO = [
    "testing.running.LoweredCase",
    "tools.catalog",
    "tools.verify.Verification",
]
# Plugins are handed these, and never make one.
_NOT_CONSTRUCTED = ("Builder", "GraphEditor", "Value", "tools.verify.Verification")


def parameters(function):
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[p.name, p.kind.name, _default(p.default)] for p in listed]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"


def _members(kind):
    if issubclass(kind, enum.Enum):
        return {member.name: [] for member in kind}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {field.name: [] for field in fields}
    for name in dir(kind):
        member = getattr(kind, name)
        ours = (getattr(member, "__module__", None) or "xnnconfigs").startswith("xnnconfigs")
        if inspect.isfunction(member) and name.startswith("__"):
            found |= {name: []} if ours and kind.__name__ == "Value" else {}
        elif ours and not name.startswith("_"):
            found[name] = parameters(member)
    return {name: value for name, value in found.items() if name[0] != "_" or name[-1] == "_"}


def surface():
    paths = [*xnnconfigs.__all__, *_ALSO]
    for module in ("errors", "fx", "hub", "llama", "match", "testing"):
        names = importlib.import_module(f"xnnconfigs.{module}").__all__
        paths += [f"{module}.{name}" for name in names]
    found = {}
    for path in paths:
        is_top = path in xnnconfigs.__all__
        subject = pkgutil.resolve_name(f"xnnconfigs{':' if is_top else '.'}{path}")
        is_enum = isinstance(subject, enum.EnumType)
        found[path] = [] if path in _NOT_CONSTRUCTED or is_enum else parameters(subject)
        if inspect.isclass(subject):
            found |= {f"{path}.{name}": value for name, value in _members(subject).items()}
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"$ {name} {flag}": [] for option in command.params for flag in option.opts}
    return found


if __name__ == "__main__":
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    )
    print("{\n" + ",\n".join(lines) + "\n}")
