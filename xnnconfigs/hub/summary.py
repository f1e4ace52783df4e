"""What `xnnconfigs export` prints."""

import os
import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Any

from xnnconfigs.hub.exporter import Exported
from xnnconfigs.hub.running import usage
from xnnconfigs.report import text


def lines(result: Exported, has_full_report: bool) -> list[str]:
    report, verdict = result.report, result.verdict
    if has_full_report:
        found = text.render(report, everything=True).splitlines()
    else:
        called = Counter({group.culprits[0].called: 1 for group in text.groups(report)})
        found = [
            *text.footprint_lines(report.footprint),
            *text.weight_lines(report.weights),
            text.summary(report),
            f"outside, the costliest first: {text.counted(called, 6) or 'nothing'}",
            *text.cache_lines(report.caches, everything=False),
            *text.note_lines(report),
            *verdict.lines,
        ]
    found += [result.answer] if result.answer else []
    wrote = f"wrote {' and '.join(map(str, result.files))}"
    found.append(
        wrote + f", and its tokenizer or processor to {result.folder}{os.sep}" * bool(result.folder)
    )
    return [*found, "To run it:", *textwrap.indent(script(result), "    ").splitlines()]


def script(result: Exported) -> str:
    path, weights = result.files[0], result.weights
    code = result.usage.replace(usage.WEIGHTS, f", data_path={str(weights)!r}" if weights else "")
    return f"path, folder = {str(path)!r}, {str(result.folder or path.parent)!r}\n{code}"


def as_json(result: Exported) -> dict[str, Any]:
    """docs/cli.md describes it."""
    accuracy = result.verdict.accuracy
    return {
        "task": result.task,
        "files": list(map(str, result.files)),
        "tokenizer": result.folder and str(result.folder),
        "methods": sorted(result.manager.methods),
        "checks": [asdict(check) for check in result.verdict.checks],
        "accuracy": accuracy and accuracy.to_dict(),
        "outcome": result.verdict.outcome,
        "answer": result.answer,
        "usage": script(result),
        "report": result.report.to_dict(),
    }
