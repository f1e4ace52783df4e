"""From a model's name to a .pte. It needs the `hub` extra. docs/hub.md describes the files."""

import os
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager

from xnnconfigs.hub.plan import Sizes

__all__ = ["export"]


def export(
    model: str | os.PathLike[str] | torch.nn.Module,
    output: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    capacity: int | None = None,
    chunk: int | None = None,
    batch: int | None = None,
    trust_remote_code: bool = False,
    progress: Callable[[str], object] = lambda step: None,
    **options: Any,
) -> ExecutorchProgramManager:
    """Exports and lowers a transformers model, by name, folder or loaded, and checks the result.

    It returns what `lower` returns. With `output`, it writes the file, and the tokenizer beside
    it. `capacity` is the most positions, `chunk` the most tokens in one call of a decoder, and
    `batch` the most samples or images. `options`, such as `quantize`, go to the partitioner.
    """
    from xnnconfigs.hub.run import Order, exported

    order = Order(model, output, task, Sizes(capacity, chunk, batch), trust_remote_code, options)
    return exported(order, progress).manager
