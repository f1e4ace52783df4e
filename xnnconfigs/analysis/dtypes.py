"""Questions about dtypes."""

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


def are_alike(first: object, second: object) -> bool:
    """Whether both are tensors, of one dtype and shape."""
    if not (isinstance(first, Node) and isinstance(second, Node) and fx.dtype(first)):
        return False
    return fx.dtype(first) == fx.dtype(second) and fx.shape(first) == fx.shape(second)


def before_widening(node: Node) -> Node:
    """The 16-bit tensor that this one was cast from, or else this one."""
    return node.all_input_nodes[0] if widens(node) else node
