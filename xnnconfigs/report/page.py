"""The report as one page, with no scripts and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from xnnconfigs.core.errors import printable
from xnnconfigs.report.model import Leftover, Report, Stretch
from xnnconfigs.report.text import (
    Group,
    cache_lines,
    counted,
    footprint_lines,
    groups,
    short_op,
    short_source,
    summary,
)

_STYLE = """
:root { color-scheme: light dark; --in: #2f7fc1; --out: #d9730d; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: auto; padding: 1rem; }
h1 { font-size: 1.4rem; } h2 { font-size: 1.1rem; margin-top: 2.5rem; } h3 { font-size: 1rem; }
h1, td, summary, p { overflow-wrap: anywhere; }
.bar { display: flex; height: 3rem; overflow-x: auto; margin: .5rem 0; }
.bar a { flex-basis: 0; min-width: 3px; box-shadow: inset -1px 0 Canvas; }
.bar a:hover, .bar a:focus { filter: brightness(1.3); }
.in { background: var(--in); } .out { background: var(--out); }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .8em; }
.stretch { display: none; border: 1px solid #8886; padding: 0 1rem 1rem; scroll-margin-top: 14rem; }
.stretch:target { display: block; }
details { border-top: 1px solid #8884; padding: .4rem 0; } summary { cursor: pointer; }
summary b { display: inline-block; width: 4em; } small, .aside { opacity: .75; }
summary small { display: block; margin-left: 5.9em; }
table { border-collapse: collapse; width: 100%; font-size: .85rem; table-layout: fixed; }
th:nth-child(-n+2) { width: 13%; } th:last-child { width: 34%; }
td, th { text-align: left; vertical-align: top; padding: .2rem .6rem .2rem 0; }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _table(leftovers: list[Leftover], total: float) -> str:
    rows = []
    for node in leftovers:
        cells = (
            f"{node.cost_us:,.1f} µs, {node.cost_us / total:.1%}",
            short_op(node.op),
            f"{', '.join(node.inputs)} → {', '.join(node.outputs)}",
            node.module,
            short_source(node.source),
        )
        rows.append(f"<tr>{''.join(f'<td>{_text(cell)}' for cell in cells)}")
    return f"<table><tr><th>Cost<th>Op<th>Tensors<th>Module<th>Source{''.join(rows)}</table>"


def _group(group: Group, total: float) -> str:
    first = group.culprits[0]
    config = f" ({first.config})" if first.config else ""
    return (
        f"<details><summary><b>{group.cost_us / total:.1%}</b>{_text(group.title)}"
        f"<small>{_text(first.reason + config)}. {_text(first.advice)}</small></summary>"
        f"{_table(group.nodes, total)}</details>"
    )


def _stretch(stretch: Stretch, anchor: str, total: float) -> tuple[str, str]:
    """A segment of the bar, and the panel that it opens."""
    kind = "Delegate" if stretch.delegated else "Fallback"
    title = f"{kind}: {sum(stretch.ops.values())} nodes, {stretch.cost_us / total:.1%} of the time"
    ops = Counter({short_op(op): count for op, count in stretch.ops.items()})
    contents = f"<p>{_text(counted(ops, len(ops)))}</p>"
    if not stretch.delegated:
        contents = _table(stretch.leftovers, total)
    return (
        f'<a class="{"in" if stretch.delegated else "out"}" href="#{anchor}" title="{title}" '
        f'aria-label="{title}" style="flex-grow:{1e4 * stretch.cost_us / total:.2f}"></a>',
        f'<section class="stretch" id="{anchor}"><h3>{title}</h3>{contents}</section>',
    )


def page(title: str, reports: Sequence[Report]) -> str:
    body = [
        f"<h1>{_text(title)}</h1><p class=aside>The program from left to right, sized by cost. "
        'Click a stretch.<span class="key in"></span>XNNPACK'
        '<span class="key out"></span>fallback</p>'
    ]
    for number, report in enumerate(reports):
        total = sum(stretch.cost_us for stretch in report.stretches) or 1
        parts = [_stretch(s, f"s{number}-{i}", total) for i, s in enumerate(report.stretches)]
        fired = Counter(dict((+report.fired).most_common()))
        plugins = ", ".join(f"{name} {version or ''}" for name, version in report.plugins.items())
        notes = [*footprint_lines(report.footprint), *cache_lines(report.caches, False)]
        body += [
            f"<h2>{_text(summary(report))}</h2>",
            f'<div class="bar">{"".join(segment for segment, _ in parts)}</div>',
            *(panel for _, panel in parts),
            *(_group(group, total) for group in groups(report)),
            *(f"<p>{_text(line)}</p>" for line in notes),
            f"<p class=aside>Fired: {_text(counted(fired, len(fired)))}<br>",
            f"Plugins: {_text(plugins)}</p>",
        ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{_text(title)}</title><style>{_STYLE}</style>{''.join(body)}</html>\n"
    )
