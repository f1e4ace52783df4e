"""Small edits that many rewrites make."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx

aten = torch.ops.aten


def with_rank(graph: GraphEditor, values: Node, rank: int) -> Node:
    """Adds leading axes of size 1, such as those that assignment drops from its right side."""
    while len(fx.shape(values)) < rank:
        values = graph.call(aten.unsqueeze.default, values, 0)
    return values


def cast(graph: GraphEditor, x: Node, dtype: torch.dtype | None) -> Node:
    """x itself if it has that dtype."""
    return x if fx.dtype(x) == dtype else graph.call(aten._to_copy.default, x, dtype=dtype)


def replace_results(graph: GraphEditor, node: Node, results: Sequence[Node]) -> Node:
    """For an op with one result or several. It returns what the rewrite is to return."""
    if fx.dtype(node):
        return results[0]
    for user in list(node.users):
        index = user.args[1]
        assert isinstance(index, int)
        graph.replace(user, results[index])
    return node


def wrapped(graph: GraphEditor, index: Node, size: int | Node | None) -> Node:
    """Indices from the front, for ones that may count from the end."""
    from_front = graph.call(aten.add.Scalar, index, size)
    return graph.call(aten.where.self, graph.call(aten.lt.Scalar, index, 0), from_front, index)
