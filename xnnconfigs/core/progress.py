"""How long work says which step it is at."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Progress = Callable[[str], object]
"""Gets a step, or a count within one, as in "rounding: weight 3 of 90, about 2 min left"."""
T = TypeVar("T")
FEWER = "give fewer or smaller calibration samples"
_SETTLED_SECONDS, _LONG_SECONDS = 5, 300


def silent(step: str) -> None:
    """The default."""


def counted(progress: Progress, step: str, items: Collection[T], quicker: str = "") -> Iterator[T]:
    """Yields the items, and reports each with the time that is left.

    If the step will take over five minutes in all, the report also names the `quicker` setting.
    """
    start = time.monotonic()
    for done, item in enumerate(items):
        message, spent = f"{step} {done + 1} of {len(items)}", time.monotonic() - start
        if done and spent >= _SETTLED_SECONDS:
            left = spent / done * (len(items) - done)
            message += (
                f", about {left / 60:.0f} min left" if left > 90 else f", about {left:.0f} s left"
            )
            if quicker and spent + left > _LONG_SECONDS:
                message += f". For a quicker export, {quicker}"
        progress(message)
        yield item
