"""Small edits that many rewrites make."""

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx

aten = torch.ops.aten


def with_rank(graph: GraphEditor, values: Node, rank: int) -> Node:
    """Adds leading axes of size 1, such as those that assignment drops from its right side."""
    while len(fx.shape(values)) < rank:
        values = graph.call(aten.unsqueeze.default, values, 0)
    return values
