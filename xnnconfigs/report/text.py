"""The report as text. Like causes share a block, and the costliest come first."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from xnnconfigs.core.errors import warn
from xnnconfigs.core.refusal import Cause
from xnnconfigs.core.text import printable

if TYPE_CHECKING:
    from xnnconfigs.report.model import Cache, Leftover, Report

_BLOCKS = 6


def groups(leftovers: list[Leftover]) -> list[list[Leftover]]:
    found = defaultdict(list)
    for leftover in sorted(leftovers, key=lambda n: -n.cost_us):
        without_sizes = re.sub(r"\[.*?\]|\d+\b(?<!float\d\d)", "", leftover.reason)
        found[leftover.cause, without_sizes].append(leftover)
    urgent = Cause.UNBOUNDED_SIZE  # It stops the lowering, whatever it costs.
    return sorted(found.values(), key=lambda g: (g[0].cause != urgent, -sum(n.cost_us for n in g)))


def counted(names: Counter[str], most: int) -> str:
    shown = [f"{name} x{count}" if count > 1 else name for name, count in names.items()]
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most} more"]
    return ", ".join(shown)


def short_op(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def summary(report: Report) -> str:
    total = sum(stretch.cost_us for stretch in report.stretches) or 1
    outside = sum(leftover.cost_us for leftover in report.leftovers)
    inside = sum(sum(s.ops.values()) for s in report.stretches if s.delegated)
    return (
        f"{report.partitioner}: {inside} nodes in {report.delegates} "
        f"delegate{'s' * (report.delegates != 1)}; {len(report.leftovers)} outside take "
        f"{outside / total:.1%} of the {'measured' if report.measured else 'estimated'} time"
    )


def render(report: Report, everything: bool = False) -> str:
    total = sum(stretch.cost_us for stretch in report.stretches) or 1
    lines, found = [summary(report)], groups(report.leftovers)
    for index, group in enumerate(found):
        first = group[0]
        share = f"{sum(leftover.cost_us for leftover in group) / total:6.1%}"
        ops = counted(Counter(short_op(leftover.op) for leftover in group), 6)
        if index >= _BLOCKS and not everything:
            lines.append(f"{share}  {ops}: {first.reason} [{first.cause}]")
            continue
        configs = counted(Counter({n.config: 1 for n in group if n.config}), 3)
        lines.append(f"{share}  {ops}")
        lines.append(f"        why: {first.reason} [{first.cause}{f'; {configs}' * bool(configs)}]")
        for node in group if everything else group[:1]:
            where = "; ".join(filter(None, [node.module, _short_source(node.source)]))
            lines.append(f"        at:  {short_op(node.op)}({', '.join(node.inputs[:3])}) {where}")
        lines.append(f"        fix: {first.advice}")
    lines += [f"cannot run: {line}" for line in _missing_kernels(report.leftovers)]
    lines += cache_lines(report.caches, everything)
    lines += _near_misses(report)
    if fired := Counter(dict((+report.fired).most_common())):
        lines.append(f"fired: {counted(fired, len(fired))}")
    lines.append(
        "plugins: " + ", ".join(f"{n} {v or ''}".strip() for n, v in report.plugins.items())
    )
    return "\n".join(map(printable, lines))


def _missing_kernels(leftovers: list[Leftover]) -> list[str]:
    first_of_each = {n.op: n for n in reversed(leftovers) if not n.has_kernel}
    return [
        f"the stock runtime has no kernel for {n.op} "
        f"({_short_source(n.source) or 'source unknown'}), which stays outside because {n.reason}"
        for n in first_of_each.values()
    ]


def warn_of_missing_kernels(leftovers: list[Leftover]) -> None:
    for line in _missing_kernels(leftovers):
        warn(f"The .pte will not load without a kernel of your own: {line}.")


def cache_lines(caches: list[Cache], everything: bool) -> list[str]:
    """Caches that fare alike share a line, unless there are few."""
    alike: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for cache in caches:
        written = "written in place" if cache.in_place else f"copied ({cache.why_copied})"
        own = cache.name if everything or len(caches) <= _BLOCKS else ""
        fate = f"{cache.tensor}, {written}; a step reads the {cache.read} ({cache.why_read})"
        alike[own, fate][cache.name] = 1
    return [f"cache: {counted(names, 2)}: {fate}" for (_, fate), names in alike.items()]


def _near_misses(report: Report) -> list[str]:
    places = defaultdict(list)
    for miss in report.near_misses:
        places[miss.config, miss.reason].append(_short_source(miss.source) or miss.module)
    lines = []
    for (config, reason), found in places.items():
        lines.append(f"near miss: {counted(Counter({config: len(found)}), 1)}: {reason}")
        lines.append(f"        at:  {found[0]}")
    return lines


def side_by_side(reports: list[Report]) -> str:
    rows: dict[str, list[object]] = {"": [report.partitioner for report in reports]}
    rows["delegates"] = [report.delegates for report in reports]
    rows["nodes outside"] = [len(report.leftovers) for report in reports]
    for cause in Cause:
        counts = [sum(n.cause is cause for n in report.leftovers) for report in reports]
        if any(counts):
            rows[f"  {cause}"] = list(counts)
    kind = "measured" if reports[0].measured else "estimated"
    rows[f"{kind} ms"] = [f"{sum(s.cost_us for s in r.stretches) / 1e3:.3f}" for r in reports]
    return "\n".join(f"{name:24}{''.join(f'{c:>12}' for c in row)}" for name, row in rows.items())


def _short_source(source: str) -> str:
    return re.sub(r"^.*?[/\\]site-packages[/\\]", "", source)


def publish(report: Report) -> None:
    """Honours XNNCONFIGS_EXPLAIN: 1 prints to stderr, and anything else but 0 is a path."""
    target = os.environ.get("XNNCONFIGS_EXPLAIN", "")
    if target.lower() in ("", "0", "false", "no"):
        return
    if target.lower() not in ("1", "true", "yes"):
        try:
            Path(target).write_text(f"{render(report, everything=True)}\n", encoding="utf-8")
            return
        except OSError as error:  # A long lowering must not be lost over its report.
            print(f"XNNCONFIGS_EXPLAIN: cannot write {target}: {error.strerror}", file=sys.stderr)
    print(report, file=sys.stderr)
