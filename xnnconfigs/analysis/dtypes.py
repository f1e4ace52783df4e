"""Which tensors a delegate can take."""

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core.dtypes import FLOATS, HALVES

aten = torch.ops.aten


def widens(node: Node) -> bool:
    if fx.op(node) is not aten._to_copy.default or fx.dtype(node) != torch.float32:
        return False
    return fx.dtype(node.all_input_nodes[0]) in HALVES


def is_float(operand: object) -> bool:
    """Whether it is a tensor that a delegate can take."""
    return isinstance(operand, Node) and fx.dtype(operand) in FLOATS
