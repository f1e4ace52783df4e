"""Builds and times each engine in a process of its own, so that peaks and pools stay apart."""

import argparse
import atexit
import importlib
import json
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

Run = Callable[[Sequence[torch.Tensor]], torch.Tensor]
Figures = dict[str, float]
_SPAWN = multiprocessing.get_context("spawn")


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


def peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss would include the parent's peak on Linux.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


@dataclass
class _Start:
    seconds: float = 0.0
    mb: float = 0.0


_LOADING = _Start()


def start_loading() -> None:
    """An engine calls it after its imports. Load time and growth of memory count from here."""
    _LOADING.seconds, _LOADING.mb = time.perf_counter(), peak_mb()


def _measured(build: Callable[..., Figures], *args: Any) -> Figures:
    warnings.simplefilter("ignore")
    return {**build(*args), "lowering peak MB": peak_mb()}


def built(path: Path, reuse: bool, build: Callable[..., Figures], *args: Any) -> Figures:
    """Runs `build(path, *args)` in a fresh process and returns the figures that it reports."""
    figures = path.with_suffix(".json")
    if not (reuse and figures.exists()):
        print(f"building {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, _SPAWN) as pool:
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


def load_pte(threads: int, path: Path, llm_kernels: bool = False) -> Run:
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime, Verification

    runtime = Runtime.get()  # Before any library of kernels, or XNNPACK misjudges the processor.
    importlib.import_module("executorch.kernels.quantized")
    if llm_kernels:
        importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    portable_lib._unsafe_reset_threadpool(threads)
    start_loading()
    program = runtime.load_program(path, verification=Verification.Minimal)
    method = program.load_method("forward")
    return lambda inputs, _owner=program: method.execute(list(inputs))[-1]  # type: ignore[misc]


def _serve(pipe: Connection, load: Callable[..., Run], *args: Any) -> None:
    warnings.simplefilter("ignore")
    run = load(*args)
    pipe.send((time.perf_counter() - _LOADING.seconds, _LOADING.mb))
    while True:
        arrays, seconds = pipe.recv()
        inputs = [torch.from_numpy(a) for a in arrays]
        times: list[float] = []
        output = None
        while not times or sum(times) < seconds:
            output = None  # Two outputs at once would inflate the peak.
            start = time.perf_counter()
            output = run(inputs)
            times.append(time.perf_counter() - start)
        assert output is not None
        pipe.send((statistics.median(times), peak_mb(), output.numpy()))


class Worker:
    """A loaded engine. `load(*args)` runs in the child and returns the function to time."""

    def __init__(self, load: Callable[..., Run], *args: Any) -> None:
        self._pipe, remote = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_serve, args=(remote, load, *args), daemon=True)
        self._process.start()
        remote.close()
        atexit.register(self.close)  # A stopped process ignores the usual request to end.
        self.load_seconds, self.start_mb = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        self.peak_mb = 0.0
        self.output = np.zeros(())

    def time(self, inputs: Iterable[torch.Tensor], seconds: float = 0.25) -> float:
        """The median time of as many calls as fit in `seconds`, and at least one."""
        self._signal(signal.SIGCONT)
        self._pipe.send(([x.numpy() for x in inputs], seconds))
        median, self.peak_mb, self.output = self._pipe.recv()
        self._signal(signal.SIGSTOP)  # An idle thread pool spins, and would slow a peer.
        return float(median)

    def first_answer(self, inputs: Iterable[torch.Tensor]) -> float:
        """The seconds to load and make one call. Ask before any other call."""
        return float(self.load_seconds + self.time(inputs, seconds=0))

    def _signal(self, number: int) -> None:
        assert self._process.pid
        os.kill(self._process.pid, number)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def race(
    entrants: Mapping[Any, tuple[Worker, Sequence[torch.Tensor]]], rounds: int
) -> dict[Any, float]:
    """Median seconds per call. Engines take turns, so that drift hits all alike."""
    times: dict[Any, list[float]] = {name: [] for name in entrants}
    for _ in range(rounds + 1):
        for name, (worker, inputs) in entrants.items():
            times[name].append(worker.time(inputs))
    return {name: statistics.median(turns[1:]) for name, turns in times.items()}


def relative_error(got: Any, wanted: Any) -> float:
    return float(np.abs(got - wanted).max() / np.abs(wanted).max())


def show(rows: Sequence[Mapping[str, Any]]) -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".4g"), end="\n\n", flush=True)
