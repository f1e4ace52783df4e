"""bucketize, as a count of comparisons."""

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite

aten = torch.ops.aten


@rewrite(aten.bucketize.Tensor, phase="canonicalize")
def bucketize(graph: GraphEditor, node: Node) -> Node | None:
    """Computes bucketize, which the edge dialect rejects, by counting boundaries.

    bucketize(x, boundaries)  ->  n - (x[..., None] <= boundaries).sum(-1)
    """
    x, boundaries, _, right = fx.arguments(node).values()
    # A comparison would not widen a lone number.
    common = torch.promote_types(x.meta["val"].dtype, boundaries.meta["val"].dtype)
    x, boundaries = graph.cast(x, common), graph.cast(boundaries, common)
    compare = aten.lt.Tensor if right else aten.le.Tensor  # NaN reaches them all, as in eager.
    above = graph.call(compare, graph.call(aten.unsqueeze.default, x, -1), boundaries)
    reached = graph.call(aten.logical_not.default, above)
    return graph.call(aten.sum.dim_IntList, reached, [-1], dtype=fx.dtype(node))


# Cases.


@bucketize.cases
def _bucketize() -> Iterator[Case]:
    edges = torch.tensor([-1.0, 0.0, 1.0])
    x = torch.tensor([[-1.0, -0.5, 0.0, 2.0, math.nan]])
    yield Case(lambda x: [torch.bucketize(x * 2, edges, right=r) for r in (False, True)], x)
