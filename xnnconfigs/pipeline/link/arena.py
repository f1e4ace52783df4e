"""Places the tensors that pass between regions, and each region's scratch memory, in one arena."""

from dataclasses import dataclass, field

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

ARENA, STATE_ARENA = 1, 2
"""ExecuTorch's ids for the memory of activations, and of the buffers that methods share."""


@dataclass(eq=False)
class Storage:
    """Bytes that are needed from one instruction to another."""

    size: int
    first: int
    last: int
    tensors: list[tuple[schema.Tensor, int]] = field(default_factory=list)
    """Each with its offset in these bytes."""


def bytes_of(tensor: schema.Tensor) -> int:
    """At its greatest size."""
    count = 1
    for size in tensor.sizes:
        count *= size
    return count * get_scalar_type(tensor.scalar_type).itemsize


def place(storages: list[Storage], alignment: int) -> int:
    """Gives each its place, the largest first, and returns the arena's size."""
    placed: list[tuple[int, int, Storage]] = []
    for storage in sorted(storages, key=lambda each: -each.size):
        start, size = 0, -(-max(storage.size, 1) // alignment) * alignment
        for begin, end, other in sorted(placed, key=lambda entry: entry[0]):
            is_alive = other.first <= storage.last and storage.first <= other.last
            if is_alive and begin < start + size:
                start = max(start, end)
        placed.append((start, start + size, storage))
        for tensor, offset in storage.tensors:
            high, low = divmod(start + offset, 2**32)
            tensor.allocation_info = schema.AllocationDetails(ARENA, low, high)
    return max((end for _, end, _ in placed), default=0)
