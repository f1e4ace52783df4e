"""Draws the pictures of the docs.

The curves come from earlier runs of the loss, decoder and speech benchmarks with the same --folder.
The README's picture is made here, from a profile of all-MiniLM-L6-v2 with each partitioner.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from xnnconfigs.report.model import Report

_INSIDE, _OUTSIDE = "#2b7bba", "#e8833a"
_LEGEND = {
    "int4": "xnnconfigs, int4",
    "Q4_0": "llama.cpp, Q4_0",
    "whole": "xnnconfigs, int8",
    "short": "xnnconfigs, int8, --short-audio",
    "whisper.cpp": "whisper.cpp, float16",
}


@dataclass(frozen=True)
class Plot:
    model: str
    x: str
    y: str
    is_logarithmic: bool = False


PLOTS = {
    "loss": Plot(
        "SmolLM2-135M-Instruct", "file size in MB", "KL divergence from the float model", True
    ),
    "decoding": Plot(
        "SmolLM2-135M-Instruct", "position in the context", "decoded tokens per second"
    ),
    "speech": Plot("whisper-tiny", "seconds of speech", "milliseconds to transcribe"),
}


def _curves(plot: Plot, path: Path) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for engine, points in json.loads(path.read_text()).items():
        xs, ys, *_ = zip(*sorted(points), strict=True)
        line = "none" if len(points[0]) == 3 else "solid"  # Labelled points are separate files.
        axes.plot(xs, ys, marker="o", linestyle=line, label=_LEGEND.get(engine, engine))
        for x, y, label in (point for point in points if len(point) == 3):
            axes.annotate(label, (x, y), (4, 4), textcoords="offset points", size=7)
    axes.margins(0.08)
    axes.set(title=plot.model, xlabel=plot.x, ylabel=plot.y)
    axes.set(**{"yscale": "log"} if plot.is_logarithmic else {"ylim": (0, None)})
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _profiles() -> list[Report]:
    from benchmarks import models
    from xnnconfigs import Registry
    from xnnconfigs.pipeline.options import Options
    from xnnconfigs.tools.explain import explain

    program, options = (
        models.ENCODERS["minilm"]("sdpa").export(),
        Options.of(registry=Registry(autoload=False)),
    )
    return explain(program, options, stock=True, profile=True, say=lambda step: None).reports


def _partitions() -> Figure:
    """Each bar is one call. Its parts are the delegates and fallback kernels, in their order."""
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    axes, names = figure.subplots(), []
    for row, report in enumerate(_profiles()):
        end = 0.0
        for stretch in report.stretches:
            width, colour = stretch.cost_us / 1e3, _INSIDE if stretch.delegated else _OUTSIDE
            axes.barh(row, width, 0.6, end, color=colour, edgecolor="white", linewidth=0.2)
            end += width
        who = "ExecuTorch's partitioner" if report.partitioner == "stock" else "xnnconfigs"
        names.append(f"{who}\n{report.delegates} delegate{'s' * (report.delegates != 1)}")
    axes.set(yticks=range(len(names)), yticklabels=names, xlabel="milliseconds")
    axes.set_title("One call of all-MiniLM-L6-v2 on 128 tokens", size=11)
    kinds = {"XNNPACK delegate": _INSIDE, "fallback kernels": _OUTSIDE}
    axes.legend(
        handles=[Patch(color=c, label=name) for name, c in kinds.items()], loc="lower right"
    )
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--output", type=Path, default=Path("docs/images"))
    parser.add_argument(
        "--plots", nargs="+", choices=["partitions", *PLOTS], default=["partitions", *PLOTS]
    )
    options = parser.parse_args()
    options.output.mkdir(exist_ok=True)
    for name in options.plots:
        plot = PLOTS.get(name)
        figure = (
            _curves(plot, options.folder / f"{name}-{plot.model}.curves.json")
            if plot
            else _partitions()
        )
        figure.savefig(options.output / f"{name}.png", dpi=110)


if __name__ == "__main__":
    main()
