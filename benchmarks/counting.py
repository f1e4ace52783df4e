"""Counts the instructions of calls on an emulated Arm, with one thread.

Counts do not see the processor's caches. It needs a C compiler, and what `verify --cpu` needs.
"""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import show
from xnnconfigs.runtime import arm, toolchain
from xnnconfigs.runtime.calls import Call


def counts(path: Path, calls: Sequence[Call], cpu: str) -> list[float]:
    """In millions, for each call. The first includes loading the file."""
    toolchain.ready(cpu)
    with tempfile.TemporaryDirectory() as folder:
        library, listing = Path(folder, "count.so"), Path(folder, "counts.txt")
        version = 1 if toolchain.qemu_version() < 9 else 2
        flags = ["-O2", "-shared", "-fPIC", f"-DAPI_VERSION={version}"]
        subprocess.run(
            ["cc", *flags, Path(__file__).with_name("count.c"), "-o", library], check=True
        )
        with mock.patch.dict(os.environ, QEMU_PLUGIN=str(library), COUNT_FILE=str(listing)):
            results = arm.run(path, calls, cpu, cores=1)
        totals = [0, *map(int, listing.read_text().split())]
    if error := next((result.error for result in results if result.error), None):
        raise RuntimeError(error)
    return [(totals[n + 1] - totals[n]) / 1e6 for n in range(len(calls))]


def mean_count(path: Path, calls: Sequence[Call], cpu: str) -> float:
    """Of all calls but the first."""
    return sum(counts(path, calls, cpu)[1:]) / (len(calls) - 1)


def show_counts(
    paths: Mapping[str, Path], steps: Mapping[str, Sequence[torch.Tensor]], cpu: str
) -> None:
    """For another benchmark: one call of our file and of the baseline."""
    files = {
        name: path
        for name, path in paths.items()
        if name.startswith(("ours", "with", "hub", "baseline"))
    }
    show(
        [
            {"millions of instructions": label}
            | {
                name: mean_count(path, [Call(list(inputs))] * 2, cpu)
                for name, path in files.items()
            }
            for label, inputs in steps.items()
        ]
    )
