"""The yardstick: what a plain XNNPACK matrix product reaches, and what a model needs."""

from argparse import Namespace
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Figures, Worker, built, load_pte, saved

_ROWS, _WIDTH, _LAYERS = 1024, 768, 4
FLOP = 2 * _ROWS * _WIDTH * _WIDTH * _LAYERS
INPUTS = (torch.ones(_ROWS, _WIDTH),)


def _build(path: Path) -> Figures:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    layers = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
    program = torch.export.export(layers, INPUTS)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return saved(path, edge.to_executorch)


def start(options: Namespace) -> Worker:
    path = options.folder / "gemm.pte"
    built(path, True, _build)
    return Worker(load_pte, options.threads, path)


def flop_of(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> int:
    # The counter does not know the fused CPU attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops()
