"""Runs a .pte on each chosen processor, and compares it with eager PyTorch."""

import copy
import os
from functools import cache

import torch

from xnnconfigs.checking.difference import assert_each_close, returned
from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.runtime import arm
from xnnconfigs.runtime.calls import Call, CallResult
from xnnconfigs.runtime.host import Host

HOST = "host"


@cache
def _host() -> Host:
    """One worker serves all cases, since it takes seconds to start."""
    return Host()


def chosen_cpus(cpu: str | None) -> list[str]:
    names = cpu or os.environ.get("XNNCONFIGS_CPU") or HOST
    return [name.strip() for name in names.split(",")]


def results_on(cpu: str, buffer: bytes, calls: list[Call]) -> list[CallResult]:
    return _host().run(buffer, calls) if cpu == HOST else arm.run(buffer, calls, cpu)


def compare(
    buffer: bytes,
    eager: torch.nn.Module,
    runs: list[tuple[torch.Tensor, ...]],
    cpu: str | None,
    max_loss: float | None = None,
) -> None:
    with torch.no_grad():
        wanted = [copy.deepcopy(tree_leaves(eager(*copy.deepcopy(inputs)))) for inputs in runs]
    for name in chosen_cpus(cpu):
        results = results_on(name, buffer, [Call(list(inputs)) for inputs in runs])
        for number, result in enumerate(results):
            run = f"Run {number} on {name}, with {runs[number][0].flatten()[:3].tolist()}...,"
            if result.outputs is None:
                raise RuntimeError(f"{run} failed: {result.error}")
            outputs = returned(result.outputs, len(wanted[number]))
            for got, expected in zip(outputs, wanted[number], strict=True):
                if max_loss is None or not expected.is_floating_point():
                    assert_each_close(got, expected, run)
                else:
                    _assert_small_loss(got, expected, max_loss, run)


def _assert_small_loss(got: torch.Tensor, wanted: torch.Tensor, most: float, run: str) -> None:
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{run} has another type"
    loss = (got.double() - wanted).square().sum() / wanted.double().square().sum().clamp(min=1e-300)
    assert loss <= most, f"{run} loses {loss:.2g}, and max_loss is {most:g}"
