"""What `xnnconfigs export` prints."""

import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from xnnconfigs.core.errors import flag
from xnnconfigs.hub import describing
from xnnconfigs.hub.request import Exported
from xnnconfigs.report import text

_LARGE_SHARE = 0.2
_SIZES = ("chunk", "batch", "image_size", "seconds", "capacity")


def lines(result: Exported, has_full_report: bool, memory: Sequence[str]) -> list[str]:
    report, verdict = result.report, result.verdict
    if has_full_report:
        found = text.render(report, everything=True).splitlines()
    else:
        called = Counter({group.culprits[0].called: 1 for group in text.groups(report)})
        found = [
            *text.footprint_lines(report.footprint),
            *text.weight_lines(report.weights),
            text.summary(report),
            f"on fallback kernels, the costliest first: {text.counted(called, 6) or 'nothing'}",
            *text.cache_lines(report.caches, everything=False),
            *text.note_lines(report),
            *verdict.lines,
        ]
    found += memory
    found += [result.answer] if result.answer else []
    wrote = f"wrote {' and '.join(map(str, result.files))}"
    found.append(
        wrote + f", and its tokenizer or processor to {result.folder}{os.sep}" * bool(result.folder)
    )
    return [*found, "To run it:", *textwrap.indent(script(result), "    ").splitlines()]


def script(result: Exported) -> str:
    """A plugin's own `usage` also gets `folder`, and the argument for a .ptd at "{weights}"."""
    path, weights, code = result.files[0], result.weights, result.usage
    if describing.LOAD in code and "folder" not in code:
        is_apart = weights and weights.parent != path.parent
        load = f"{describing.LOAD[:-1]}, weights={str(weights)!r})" if is_apart else describing.LOAD
        return f"path = {str(path)!r}\n{code.replace(describing.LOAD, load)}"
    code = code.replace("{weights}", f", data_path={str(weights)!r}" if weights else "")
    return f"path, folder = {str(path)!r}, {str(result.folder or path.parent)!r}\n{code}"


def as_json(result: Exported, peak_bytes: int | None) -> dict[str, Any]:
    """docs/cli.md describes it."""
    accuracy = result.verdict.accuracy
    return {
        "task": result.manifest.task,
        "files": list(map(str, result.files)),
        "tokenizer": result.folder and str(result.folder),
        "methods": sorted(result.manager.methods),
        "checks": [asdict(check) for check in result.verdict.checks],
        "accuracy": accuracy and accuracy.to_dict(),
        "outcome": result.verdict.outcome,
        "answer": result.answer,
        "usage": script(result),
        "manifest": result.manifest.to_dict(),
        "peak_bytes": peak_bytes,
        "report": result.report.to_dict(),
    }


def memory_lines(result: Exported, peak_bytes: int) -> list[str]:
    """Gives the peak memory, and an option for each large part of it."""
    footprint, options, advice = result.report.footprint, result.manifest.options, []
    assert footprint
    state = sum(part.bytes for part in footprint.in_memory if part.name.startswith("buffer "))
    weights = sum(path.stat().st_size for path in filter(None, (result.files[0], result.weights)))
    rest, large = peak_bytes - state - weights, _LARGE_SHARE * peak_bytes
    if state > large:
        half = "--enable half_cache, or " * ("half_cache" not in options.get("enable", ()))
        advice.append(
            f"the caches take {decimal(state)}, and {half}half the --capacity halves that"
        )
    if weights > large and not options.keys() & {"quantize", "max_size"}:
        advice.append(f"the weights take {decimal(weights)}, and --quantize int8 leaves a quarter")
    elif (
        weights > large
        and options.get("quantize") == "int8"
        and "generation" in result.manifest.preprocessing
    ):
        advice.append(f"the weights take {decimal(weights)}, and --quantize int4 leaves about half")
    fixed = ["seconds"] if "whisper" in result.manifest.preprocessing else []
    if rest > large and (sizes := [n for n in _SIZES if n in result.honours and n not in fixed]):
        flags = " or ".join(map(flag, sizes))
        advice.append(f"working memory takes {decimal(rest)}, and a smaller {flags} lowers that")
    return [
        f"peak memory on this machine: {decimal(peak_bytes)}",
        *(f"  {each}" for each in advice),
    ]
