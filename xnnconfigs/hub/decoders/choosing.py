"""Picks the best token in the file."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


def best_token(scores: Tensor) -> Tensor:
    """Returns `scores.argmax()` as a vector. A delegate finds its block, which is faster."""
    if len(scores) <= 2 * _BLOCK:
        return scores.argmax(0, True)
    blocks = F.pad(scores, (0, -len(scores) % _BLOCK), value=-torch.inf).view(-1, _BLOCK)
    block = blocks.amax(1).argmax(0, True)
    return block * _BLOCK + blocks.index_select(0, block).argmax(1)
