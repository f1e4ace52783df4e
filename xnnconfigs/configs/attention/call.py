"""Attention by its meaning, whichever way the model writes it."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx


@dataclass(frozen=True)
class Mask:
    """Numbers that are added to the scores, or booleans that are True where a key shows."""

    node: Node
    hidden: float = -math.inf  # What booleans add to a score that they hide.
    replaces: bool = False  # They put `hidden` in the score's place instead.

    @property
    def is_boolean(self) -> bool:
        return fx.dtype(self.node) == torch.bool


@dataclass(frozen=True)
class AttentionCall:
    """`softmax(q @ k.mT * scale) @ v`, with k and v as they were before heads were repeated."""

    q: Node
    k: Node
    v: Node
    scale: float
    masks: tuple[Mask, ...] = ()  # In the order in which they apply.
    is_causal: bool = False
    zeroes_masked_rows: bool = False  # SDPA gives 0 for a row of -inf, and softmax gives NaN.
    cap: float = 0.0  # If set, the scores are `cap * tanh(scores)` before any mask.
    sinks: Node | None = None  # A column of scores that takes weight and has no value.
