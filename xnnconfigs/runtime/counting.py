"""Counts the instructions of calls on an emulated Arm, with one thread.

A count does not see the processor's caches. It needs a C compiler, and what `verify --cpu` needs.
"""

import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from xnnconfigs.core.errors import CheckError
from xnnconfigs.runtime import arm, toolchain
from xnnconfigs.runtime.calls import Call


def counts(path: Path, calls: Sequence[Call], cpu: str, weights: Path | None = None) -> list[float]:
    """Returns millions of instructions for each call. A method's first call includes loading it."""
    toolchain.ready(cpu)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "counts.txt")
        counter = f"{toolchain.build_counter(Path(folder))},counts={listing}"
        results = arm.run(path, calls, cpu, cores=1, weights=weights, counter=counter)
        if failed := next((result for result in results if result.error), None):
            raise CheckError(f"{path} does not run on Arm: {failed.error}", failed.crashed)
        totals = [0, *map(int, listing.read_text().split())][: len(calls) + 1]
    return [(after - before) / 1e6 for before, after in pairwise(totals)]


def mean_count(path: Path, calls: Sequence[Call], cpu: str) -> float:
    """Returns the mean of all calls but the first."""
    return sum(counts(path, calls, cpu)[1:]) / (len(calls) - 1)
