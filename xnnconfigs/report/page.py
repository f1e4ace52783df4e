"""The report as one page, with no scripts and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from xnnconfigs.core.text import printable
from xnnconfigs.report.model import Leftover, Report, Stretch
from xnnconfigs.report.text import cache_lines, counted, groups, short_op, summary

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
table { border-collapse: collapse; width: 100%; font-size: .85rem; table-layout: fixed; }
th:nth-child(4) { width: 38%; } th:first-child, th:last-child { width: 11%; }
td, th { text-align: left; vertical-align: top; padding: .2rem .6rem .2rem 0; }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _causes(leftovers: list[Leftover], total: float, unfolded: bool) -> str:
    blocks = []
    for group in groups(leftovers):
        first, share = group[0], sum(node.cost_us for node in group) / total
        ops = counted(Counter(short_op(node.op) for node in group), 6)
        cells = (
            (
                short_op(n.op),
                f"{', '.join(n.inputs)} → {', '.join(n.outputs)}",
                n.module,
                n.source,
                n.config or "none",
            )
            for n in group
        )
        rows = "".join(f"<tr>{''.join(f'<td>{_text(c)}' for c in row)}" for row in cells)
        blocks.append(
            f"<details{' open' * unfolded}><summary><b>{share:.1%}</b>{_text(first.reason)} "
            f"<small>{_text(ops)}</small></summary><p>{_text(first.advice)}</p>"
            f"<table><tr><th>Op<th>Tensors<th>Module<th>Source<th>Config{rows}</table></details>"
        )
    return "".join(blocks)


def _stretch(stretch: Stretch, anchor: str, total: float) -> tuple[str, str]:
    """A segment of the bar, and the panel that it opens."""
    kind = "Delegate" if stretch.delegated else "Fallback"
    title = f"{kind}: {sum(stretch.ops.values())} nodes, {stretch.cost_us / total:.1%} of the time"
    ops = Counter({short_op(op): count for op, count in stretch.ops.items()})
    inside = f"<p>{_text(counted(ops, len(ops)))}</p>" if stretch.delegated else ""
    return (
        f'<a class="{"in" if stretch.delegated else "out"}" href="#{anchor}" title="{title}" '
        f'aria-label="{title}" style="flex-grow:{1e4 * stretch.cost_us / total:.2f}"></a>',
        f'<section class="stretch" id="{anchor}"><h3>{title}</h3>{inside}'
        f"{_causes(stretch.leftovers, total, True)}</section>",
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
        body += [
            f"<h2>{_text(summary(report))}</h2>",
            f'<div class="bar">{"".join(segment for segment, _ in parts)}</div>',
            *(panel for _, panel in parts),
            _causes(report.leftovers, total, False),
            *(f"<p>{_text(line)}</p>" for line in cache_lines(report.caches, False)),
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
