"""One call of a check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.runtime.calls import Call

Judge = Callable[[Sequence[Any], bool], str]
"""Gets a call's outputs and whether the file is lossy. Returns what is wrong, or nothing."""


@dataclass(frozen=True)
class Trial:
    """A call, and what the float model gives for it in eager PyTorch."""

    label: str
    call: Call
    wanted: Sequence[Any]
    is_checked: bool = True
    """Whether the lowering is checked on it. Those that are not must come last."""
    is_measured: bool = False
    """Whether a quantized file's accuracy is measured on it."""
    meanings: Sequence[Meaning | None] | None = None
    """Of its outputs. By default they are read from the graph."""
    judge: Judge | None = None
    """For outputs that rounding may change, as a search's. It takes the place of `wanted`."""
    patience: float | None = None
    """For a method with a `while` loop: the seconds after which the file is taken to hang."""
