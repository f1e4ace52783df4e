"""Keeps a lowering apart from the settings of the caller's process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Runs a block without autocast, in float32, and on random numbers of its own.

    The caller's settings and generator are as before when it ends. It also serves as a decorator.
    """
    dtype = torch.get_default_dtype()
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
