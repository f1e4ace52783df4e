"""How long work says which step it is at."""

from collections.abc import Callable

Progress = Callable[[str], object]
"""Gets a step, or a count within one, as in "rounding: weight 3 of 90"."""


def silent(step: str) -> None:
    """The default."""
