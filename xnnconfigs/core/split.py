"""Samples in two parts: those that calibrate, and those that are held out to measure the loss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_HELD_OUT_SHARE = 4


@dataclass(frozen=True)
class Split(Generic[T]):
    """The samples for a quantized file, whether texts, pictures, tensors or calls."""

    calibration: list[T] = field(default_factory=list)
    held_out: list[T] = field(default_factory=list)
    source: str = "your samples"
    """How the report names them."""
    is_synthetic: bool = False
    """Whether they are made up, and so can miss a loss."""
    has_calibrated: bool = False
    """Whether the held-out ones calibrate too, since there were too few."""

    @classmethod
    def of(cls, items: Sequence[T], in_order: bool = False) -> "Split[T]":
        """Holds out one of each four, or the last ones if they must stay `in_order`."""
        unseen = held_out(len(items), in_order)
        seen = [item for at, item in enumerate(items) if at not in unseen]
        return cls(seen, [items[at] for at in unseen])

    def map(self, change: Callable[[T], U]) -> "Split[U]":
        """Returns the same split, with each sample changed."""
        return self.flat_map(lambda item: [change(item)])

    def flat_map(self, change: Callable[[T], Iterable[U]]) -> "Split[U]":
        """Returns the same split, with any number of samples in place of each."""
        parts = self.calibration, self.held_out
        return self.with_samples(
            *([new for item in part for new in change(item)] for part in parts)
        )

    def with_samples(self, calibration: list[U], held_out: list[U]) -> "Split[U]":
        """Returns other samples that come from the same source."""
        changed: Any = self
        return replace(changed, calibration=calibration, held_out=held_out)

    def at_most(self, calibration: int, held_out: int) -> "Split[T]":
        """Returns no more samples than this, spread evenly over all of them."""
        parts = spread(self.calibration, calibration), spread(self.held_out, held_out)
        return self.with_samples(*parts)


def held_out(count: int, in_order: bool = False) -> list[int]:
    """Returns the indices to hold out. They vary, since samples often come in cycles."""
    blocks = count // _HELD_OUT_SHARE
    if in_order or not blocks:
        return list(range(count - max(blocks, count > 1), count))
    return [_HELD_OUT_SHARE * block + (-1 - block) % _HELD_OUT_SHARE for block in range(blocks)]


def spread(items: Sequence[T], most: int) -> list[T]:
    """Returns no more than `most` items, at even distances."""
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]
