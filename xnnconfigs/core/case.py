"""What a config declares about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from xnnconfigs.core.refusal import Cause

Inputs = torch.Tensor | tuple[torch.Tensor, ...]


@dataclass
class Case:
    """A small model, and what must become of it. Its result must equal eager's."""

    model: Callable[..., Any]
    """A module, or a function of tensors."""
    inputs: Inputs
    """The example that is exported."""
    _: KW_ONLY
    more: Sequence[Inputs] = ()
    """Further inputs, run in order on the same loaded program."""
    dynamic: Sequence[Mapping[int, Any] | None] | Mapping[int, Any] | None = None
    """For each input, or the only one: {axis: torch.export.Dim}."""
    refused: Cause | str | None = None
    """The cause, or words from the reason, with which the config must refuse."""
    extreme: bool = False
    """Also run with huge, tiny, infinite and NaN values in the first input."""
    nodes: Mapping[str, int] = field(default_factory=dict)
    """How many XNNPACK nodes of each kind must be serialized, such as {"Softmax": 1}."""
    may_stay: Sequence[str] | None = ()
    """Floating-point ops that may compute outside the delegate, such as "where". None for any."""
    delegates: int | None = 1
    """How many delegates there must be, unless the case is refused. None for any number."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the partitioner."""
    traps: bool = True
    """Also run after a convolution, in float16, and on a data-dependent batch with zero rows."""
    max_loss: float | None = None
    """For a case that rounds: the greatest power of an output's error, as a share of its own."""
