"""Prints a table of Arm instructions for another benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.harness import show
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.counting import mean_count


def show_counts(
    paths: Mapping[str, Path], steps: Mapping[str, Sequence[torch.Tensor]], cpu: str
) -> None:
    """For another benchmark: one call of our file and of the baseline."""
    files = {
        name: path for name, path in paths.items() if name.startswith(("ours", "with", "baseline"))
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
