"""Writes the tokenizer beside a file, and the lines that describe both."""

import tempfile
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from xnnconfigs.core.files import write_atomically
from xnnconfigs.report import text
from xnnconfigs.report.model import Report


def write_processor(processor: Any, beside: Path) -> Path:
    """Returns its folder: the file's, or one named after the file if another tokenizer is there."""
    with tempfile.TemporaryDirectory() as scratch:
        processor.save_pretrained(scratch)
        found = [path for path in Path(scratch).rglob("*") if path.is_file()]
        contents = {path.relative_to(scratch): path.read_bytes() for path in found}
    folder = beside.parent
    if any(_holds_other(folder / name, data) for name, data in contents.items()):
        folder /= f"{beside.stem}-tokenizer"
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, lambda file, data=data: file.write(data))  # type: ignore[misc]
    return folder


def _holds_other(path: Path, data: bytes) -> bool:
    return path.exists() and (not path.is_file() or path.read_bytes() != data)


def described(report: Report) -> list[str]:
    called = Counter({group.culprits[0].called: 1 for group in text.groups(report)})
    return [
        *text.footprint_lines(report.footprint),
        text.summary(report),
        f"outside, the costliest first: {text.counted(called, 6) or 'nothing'}",
        *text.cache_lines(report.caches, everything=False),
    ]


def how_to_run(usage: str, path: Path, folder: Path) -> list[str]:
    script = f"path, folder = {str(path)!r}, {str(folder)!r}\n{usage}"
    return ["To run it:", *textwrap.indent(script, "    ").splitlines()]
