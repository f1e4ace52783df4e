"""What an analysis needs of the graph that it is asked about."""

from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import torch

T = TypeVar("T")


class Facts(Protocol):
    """A `GraphEditor` is one."""

    def value(self, node: object) -> torch.Tensor | None:
        """The contents of a stored constant."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """The result of `make()`, remembered under `key`."""
