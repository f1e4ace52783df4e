"""The dtypes that XNNPACK computes in."""

import torch
from torch.fx import Node

from xnnconfigs import fx

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)


def is_float(operand: object) -> bool:
    """Whether it is a tensor that a delegate can take."""
    return isinstance(operand, Node) and fx.dtype(operand) in FLOATS
