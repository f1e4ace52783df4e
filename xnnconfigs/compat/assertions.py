"""Edits the assertions on sizes, which tracing trusts and the .pte does not hold."""

import operator
from collections.abc import Mapping

import sympy
import torch
from torch.fx import Graph, Node

from xnnconfigs.compat.names import assert_scalar, aten_op

NMS = "torchvision.nms.default"  # By name, since torchvision may not be installed.


def raise_lower_limits(graph: Graph, least: Mapping[sympy.Symbol, int]) -> None:
    """Turns `assert size >= 0` into `assert size >= least[size]`.

    A partitioner may change a number, since ExecuTorch compares only ops and their wiring.
    """
    for node in graph.find_nodes(op="call_function", target=operator.ge):
        size, limit = node.args
        if not isinstance(size, Node) or limit not in (0, 1):
            continue
        value = size.meta["val"]
        asserted = all(aten_op(user.target) is assert_scalar for user in node.users)
        if asserted and isinstance(value, torch.SymInt) and value.node.expr in least:
            node.update_arg(1, least[value.node.expr])


def let_nms_keep_nothing(graph: Graph) -> None:
    """torchvision's trace asserts that nms keeps two boxes or more, which eager does not."""
    for node in graph.find_nodes(op="call_function", target=operator.ge):
        size, limit = node.args
        is_size = isinstance(size, Node) and aten_op(size.target) is torch.ops.aten.sym_size.int
        is_kept = is_size and str(node.all_input_nodes[0].all_input_nodes[0].target) == NMS
        if is_kept and limit == 2 and all(aten_op(n.target) is assert_scalar for n in node.users):
            node.update_arg(1, 0)
