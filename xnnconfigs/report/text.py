"""The report as text. Like calls share a block, and the costliest come first."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from xnnconfigs.core.errors import LoweringError, printable, warn
from xnnconfigs.core.refusal import Cause

if TYPE_CHECKING:
    from xnnconfigs.report.model import Cache, Footprint, Leftover, Report, StoredWeight

_BLOCKS, _LINES = 4, 10
_FEW_CACHES = 6


@dataclass
class Group:
    """Calls of one op that stay outside for one reason."""

    culprits: list[Leftover] = field(default_factory=list)  # One for each call, costliest first.
    nodes: list[Leftover] = field(default_factory=list)  # With all that is charged to them.

    @property
    def cost_us(self) -> float:
        return sum(node.cost_us for node in self.nodes)

    @property
    def title(self) -> str:
        """Such as "mish x5 (as log1p, where.self), in 5 cuts of the delegate"."""
        called = self.culprits[0].called
        title = counted(Counter({called: len(self.culprits)}), 1)
        parts = Counter({short_op(node.op): 1 for node in self.nodes})
        if [part.partition(".")[0].removesuffix("_copy") for part in parts] != [
            called.removesuffix("_copy")
        ]:
            title += f" (as {counted(parts, 4)})"
        if cuts := sum(culprit.cuts for culprit in self.culprits):
            title += ", cutting the delegate" + f" {cuts} times" * (cuts > 1)
        return title


def groups(report: Report) -> list[Group]:
    found: dict[tuple[str, Cause, str], Group] = defaultdict(Group)
    regions = (groupby(method, lambda stretch: stretch.region) for method in report.methods)
    for _, stretches in chain.from_iterable(regions):
        leftovers = [node for stretch in stretches for node in stretch.leftovers]
        by_name = {node.name: node for node in leftovers}
        for node in sorted(leftovers, key=lambda n: -n.cost_us):
            culprit = node if node.charged_to == node.name else by_name.get(node.charged_to, node)
            without_sizes = re.sub(r"\[.*?\]|\d+\b(?<!float\d\d)", "", culprit.reason)
            group = found[culprit.called, culprit.cause, without_sizes]
            group.nodes.append(node)
            if culprit is node:
                group.culprits.append(node)
    urgent = Cause.UNBOUNDED_SIZE  # It stops the lowering, whatever it costs.
    led = (group for group in found.values() if group.culprits)
    return sorted(led, key=lambda group: (group.culprits[0].cause != urgent, -group.cost_us))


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
        f"delegate{'s' * (report.delegates != 1)}; {len(report.leftovers)} on fallback kernels, "
        f"with {outside / total:.1%} of the {'measured' if report.measured else 'estimated'} time"
    )


def render(report: Report, everything: bool = False) -> str:
    total = sum(stretch.cost_us for stretch in report.stretches) or 1
    lines, found = [summary(report)], groups(report)
    shown = found if everything else found[:_LINES]
    for index, group in enumerate(shown):
        heading, first = f"{group.cost_us / total:6.1%}  {group.title}", group.culprits[0]
        if index < _BLOCKS or everything:
            lines += [heading, *_details(group, everything)]
        else:
            lines.append(f"{heading}: {first.reason} [{first.cause}]")
    if rest := found[len(shown) :]:
        names = counted(Counter({group.culprits[0].called: 1 for group in rest}), 8)
        lines.append(f"{sum(group.cost_us for group in rest) / total:6.1%}  also {names}")
    lines += _control_flow_lines(report, everything)
    lines += footprint_lines(report.footprint)
    lines += weight_lines(report.weights)
    if everything:
        lines += [f"weight: {w.name}: {w.form}, {decimal(w.bytes)}" for w in report.weights]
    lines += [f"cannot run: {line}" for line in _missing_kernels(report.leftovers)]
    lines += cache_lines(report.caches, everything)
    lines += report.check.lines if report.check else []
    lines += _near_misses(report)
    lines += note_lines(report)
    if fired := Counter(dict((+report.fired).most_common())):
        lines.append(f"configs applied: {counted(fired, len(fired))}")
    lines.append(
        "plugins: " + ", ".join(f"{n} {v or ''}".strip() for n, v in report.plugins.items())
    )
    return "\n".join(map(printable, lines))


def _control_flow_lines(report: Report, everything: bool) -> list[str]:
    places = defaultdict(list)
    for stretch in filter(lambda each: each.place, report.stretches):
        places[stretch.place].append(stretch)
    lines = [
        f"in {place}: delegates {sum(each.delegated for each in found)}, "
        f"fallback nodes {sum(len(each.leftovers) for each in found)}"
        for place, found in places.items()
    ]
    if everything or len(lines) <= _LINES:
        return lines
    return [*lines[:_LINES], f"and {len(lines) - _LINES} more branches and loops"]


def _details(group: Group, everything: bool) -> list[str]:
    first = group.culprits[0]
    configs = counted(Counter({n.config: 1 for n in group.culprits if n.config}), 3)
    lines = [f"why: {first.reason} [{first.cause}{f'; {configs}' * bool(configs)}]"]
    for node in group.nodes if everything else [first]:
        where = "; ".join(filter(None, [node.module, short_source(node.source)]))
        lines.append(f"at:  {short_op(node.op)}({', '.join(node.inputs[:3])}) {where}")
    return [f"        {line}" for line in (*lines, f"fix: {first.advice}")]


def footprint_lines(footprint: Footprint | None) -> list[str]:
    if not footprint:
        return []
    totals = {
        f"file: {decimal(footprint.file_bytes)}": footprint.in_file,
        f"planned memory: {decimal(footprint.planned_bytes)}": footprint.in_memory,
    }
    lines = []
    for total, parts in totals.items():
        largest = ", ".join(f"{part.name} ({decimal(part.bytes)})" for part in parts[:3])
        lines.append(f"{total}; largest parts: {largest}" if parts else total)
    return lines


def weight_lines(weights: list[StoredWeight]) -> list[str]:
    sizes: Counter[str] = Counter()
    floats: dict[str, Counter[str]] = defaultdict(Counter)
    for weight in weights:
        if weight.why_float:
            floats[weight.why_float][weight.name] += weight.bytes
        else:
            sizes[weight.form] += weight.bytes
    parts = [f"{decimal(size)} in {name}" for name, size in sizes.most_common()]
    if rotated := sum(weight.rotated for weight in weights):
        parts.append(f"{rotated} rotated")
    if smoothed := sum(weight.smoothed for weight in weights):
        parts.append(f"{smoothed} smoothed")
    if apart := sum(weight.float_channels > 0 for weight in weights):
        parts.append(f"{apart} with float channels")
    if static := sum(weight.static for weight in weights):
        parts.append(f"{static} static")
    lines = [f"quantized: {', '.join(parts)}"] if parts else []
    if widened := Counter(weight.name for weight in weights if weight.widened):
        lines.append(
            f"kept in float: {counted(widened, 3)}: static int8 would cost too much accuracy"
        )
    for reason, found in sorted(floats.items(), key=lambda entry: -entry[1].total()):
        names = counted(Counter({name: 1 for name, _ in found.most_common()}), 3)
        lines.append(f"stays float: {names} ({decimal(found.total())}): {reason}")
    return lines


def _missing_kernels(leftovers: list[Leftover]) -> list[str]:
    first_of_each = {n.op: n for n in reversed(leftovers) if not n.has_kernel}
    return [
        f"the stock runtime has no kernel for {n.op} "
        f"({short_source(n.source) or 'source unknown'}), which is not delegated because "
        f"{n.reason}"
        + f". {n.advice.rstrip('.')}"
        * (n.advice.startswith("Install the plugin") or bool(n.config))
        for n in first_of_each.values()
    ]


def require_kernels(leftovers: list[Leftover]) -> None:
    """Raises for the ops of PyTorch that no stock runtime can run. A user's own op may stay."""
    theirs = [n for n in leftovers if n.op.startswith(("aten.", "prims.", "torchvision."))]
    for line in _missing_kernels(theirs):
        raise LoweringError(printable(f"The .pte would not load: {line}."))


def warn_of_missing_kernels(leftovers: list[Leftover]) -> None:
    for line in _missing_kernels(leftovers):
        warn(f"The .pte will not load without a kernel of your own: {line}.")


def cache_lines(caches: list[Cache], everything: bool) -> list[str]:
    """Caches that fare alike share a line, unless there are few."""
    alike: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for cache in caches:
        written = "written in place" if cache.in_place else f"copied ({cache.why_copied})"
        own = cache.name if everything or len(caches) <= _FEW_CACHES else ""
        fate = f"{cache.tensor}, {written}; a step reads the {cache.read} ({cache.why_read})"
        alike[own, fate][cache.name] = 1
    return [f"cache: {counted(names, 2)}: {fate}" for (_, fate), names in alike.items()]


def _near_misses(report: Report) -> list[str]:
    indices = defaultdict(list)
    for miss in report.near_misses:
        indices[miss.config, miss.reason].append(short_source(miss.source) or miss.module)
    lines = []
    for (config, reason), found in indices.items():
        lines.append(f"near miss: {counted(Counter({config: len(found)}), 1)}: {reason}")
        lines.append(f"        at:  {found[0]}")
    return lines


def side_by_side(reports: list[Report]) -> str:
    rows: dict[str, list[object]] = {"": [report.partitioner for report in reports]}
    rows["delegates"] = [report.delegates for report in reports]
    rows["fallback nodes"] = [len(report.leftovers) for report in reports]
    for cause in Cause:
        counts = [sum(n.cause is cause for n in report.leftovers) for report in reports]
        if any(counts):
            rows[f"  {cause}"] = list(counts)
    kind = "measured" if reports[0].measured else "estimated"
    rows[f"{kind} ms"] = [f"{sum(s.cost_us for s in r.stretches) / 1e3:.3f}" for r in reports]
    return "\n".join(f"{name:24}{''.join(f'{c:>12}' for c in row)}" for name, row in rows.items())


def short_source(source: str) -> str:
    """From a package's name on, or a file of the user's with its folder."""
    position = re.match(r"(.*?)(:\d+(?::.*)?)$", source)
    if not position:
        return source
    parts = re.split(r"[/\\]", position[1])
    packages = [at for at, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    return "/".join(parts[packages[-1] + 1 :] if packages else parts[-2:]) + position[2]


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


def note_lines(report: Report) -> list[str]:
    return [f"note: {note}" for note in dict.fromkeys(report.notes)]
