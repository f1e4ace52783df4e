"""Builds and times each engine in a process of its own, so that peaks and pools stay apart."""

import argparse
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.timed_file import TimedFile
from xnnconfigs.runtime.timing import (
    SPAWN,
    TURN_SECONDS,
    EngineProcess,
    in_turns,
    median_seconds,
    peak_bytes,
)

Run = Callable[[Sequence[torch.Tensor]], torch.Tensor]
Figures = dict[str, float]


def arguments(
    description: str | None, engines: Sequence[str], has_baseline: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--engines", nargs="+", choices=engines, default=list(engines))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15, help="turns that each engine is timed")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument(
        "--reuse", nargs="*", default=[], metavar="ENGINE", help="keep these engines' built files"
    )
    if has_baseline:
        parser.add_argument(
            "--baseline", type=Path, metavar="FOLDER", help="also race the files of another commit"
        )
    if "litert" in engines:
        parser.add_argument(
            "--litert-python", default=sys.executable, help="see benchmarks/litert.py"
        )
    parser.add_argument(
        "--instructions", metavar="CPU", help="also count them on this emulated Arm"
    )
    parser.add_argument("--build-only", action="store_true")
    return parser


def _measured(build: Callable[..., Figures], *args: Any) -> Figures:
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    figures = build(*args)
    return {
        "lowering s": time.perf_counter() - start,
        **figures,
        "lowering peak MB": peak_bytes() / 1e6,
    }


def built(path: Path, reuse: bool, build: Callable[..., Figures], *args: Any) -> Figures:
    """Runs `build(path, *args)` in a fresh process and returns the figures that it reports."""
    figures = path.with_suffix(".json")
    if not (reuse and figures.exists()):
        print(f"building {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, SPAWN) as pool:
            figures.write_text(json.dumps(pool.submit(_measured, build, path, *args).result()))
    return json.loads(figures.read_text())


def saved(path: Path, lower: Callable[[], Any]) -> Figures:
    """Times a lowering that returns an ExecutorchProgramManager, and writes its .pte."""
    start = time.perf_counter()
    manager = lower()
    path.write_bytes(manager.buffer)
    seconds = time.perf_counter() - start
    plan = next(p for p in manager.executorch_program.execution_plan if p.name == "forward")
    calls = [type(i.instr_args).__name__ for chain in plan.chains for i in chain.instructions]
    return {
        "delegates": calls.count("DelegateCall"),
        "planned MB": sum(plan.non_const_buffer_sizes) / 1e6,
        "file MB": path.stat().st_size / 1e6,
        "lowering s": seconds,
    }


def load_pte(threads: int, path: Path) -> Run:
    file = TimedFile(path, None, ["forward"], threads)
    return lambda inputs: file.run(Call(list(inputs)))[-1]


def _timed(run: Run, inputs: Sequence[torch.Tensor], seconds: float) -> tuple[float, Any]:
    last: list[torch.Tensor] = []

    def call() -> None:
        last.clear()  # Two outputs at once would inflate the peak.
        last.append(run(inputs))

    return median_seconds(call, seconds), last[0].numpy()


class Worker(EngineProcess):
    """An engine that is a function from tensors to a tensor. It keeps the last output."""

    output = np.zeros(())

    def time(self, inputs: Iterable[torch.Tensor], seconds: float = TURN_SECONDS) -> float:
        """Returns the median time of as many calls as fit into `seconds`."""
        median, self.output = self.ask(_timed, list(inputs), seconds)
        return median

    def first_answer(self, inputs: Iterable[torch.Tensor]) -> float:
        """Returns the seconds to load and make one call. Ask before any other call."""
        return self.load_seconds + self.time(inputs, seconds=0)


def race(
    entrants: Mapping[Any, tuple[Worker, Sequence[torch.Tensor]]], rounds: int
) -> dict[Any, float]:
    """Returns each engine's median seconds for a call, after one turn to warm up."""

    def turn(name: Any, number: int) -> float:
        worker, inputs = entrants[name]
        return worker.time(inputs)

    times = in_turns({name: partial(turn, name) for name in entrants}, rounds + 1)
    return {name: statistics.median(turns[1:]) for name, turns in times.items()}


def relative_error(got: Any, wanted: Any) -> float:
    return float(np.abs(got - wanted).max() / np.abs(wanted).max())


def show(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".4g"), end="\n\n", flush=True)


def save_curves(folder: Path, name: str, curves: Mapping[str, Sequence[Sequence[Any]]]) -> None:
    """Keeps each engine's points for `benchmarks.plots`. A point is x, y and perhaps a label."""
    (folder / f"{name}.curves.json").write_text(json.dumps(curves))
