"""What worked with a release still works. api_surface.json holds all since bf0aeab."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import xnnconfigs
from tests.api_surface import surface

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/api_surface.json").read_text())


def accepts(old, new):
    """Whether each call that fits the old parameters fits the new ones, and means the same."""
    positional = [p for p in old if p[1].startswith("POSITIONAL")]
    kept = new[: len(positional)] == positional and all(p in new for p in old)
    return kept and all(p[2] != "required" or p[1].startswith("VAR") for p in new if p not in old)


def test_nothing_public_is_gone_or_changed():
    now = surface()
    assert [name for name in RELEASED if name not in now] == []
    assert [name for name, old in RELEASED.items() if not accepts(old, now[name])] == []


@pytest.mark.parametrize(
    "new",
    [
        [],
        [["b", "POSITIONAL_OR_KEYWORD", "1"]],
        [["a", "POSITIONAL_OR_KEYWORD", "2"]],
        [["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", "required"]],
    ],
)
def test_a_break_is_seen(new):
    assert not accepts([["a", "POSITIONAL_OR_KEYWORD", "1"]], new)


def test_each_name_in_the_docs_can_be_imported():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages)
    names = set(re.findall(r"(?<![\w./-])xnnconfigs(?:\.\w+)+", text))
    assert "xnnconfigs.lower" in names
    for name in names:
        pkgutil.resolve_name(name)


def test_each_public_name_has_a_docstring():
    modules = xnnconfigs, xnnconfigs.fx, xnnconfigs.match, xnnconfigs.testing
    subjects = {name: getattr(module, name) for module in modules for name in module.__all__}
    for owner, kind in list(subjects.items()):
        for name, member in inspect.getmembers(kind) if inspect.isclass(kind) else ():
            function = getattr(member, "fget", member)
            if name[0] != "_" and str(getattr(function, "__module__", "")).startswith("xnnconfigs"):
                subjects[f"{owner}.{name}"] = function
    assert [name for name, subject in subjects.items() if not subject.__doc__] == []
