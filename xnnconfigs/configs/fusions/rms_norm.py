"""RMS norm that a model writes out."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import (
    Case,
    Cause,
    GraphEditor,
    Refusal,
    fx,
    match,
    rewrite,
)

aten = torch.ops.aten


@rewrite(aten.mul.Tensor, aten.div.Tensor, requires=["rms_norm"])
def spelled_rms_norm(graph: GraphEditor, node: Node) -> Node | None:
    """`x * rsqrt(mean(x ** 2, -1) + eps)` and its variants become one RMS norm."""
    for pairs, exponent in ((match.product(node), -0.5), (match.quotient(node), 0.5)):
        for x, factor in pairs:
            root = match.power(factor)
            eps = _eps(root.base, x) if root and root.exponent == exponent else None
            if eps is None:
                continue
            if fx.dtype(x) != fx.dtype(node):
                raise Refusal(f"it scales {fx.dtype(x)} to {fx.dtype(node)}", Cause.DTYPE)
            return graph.call(aten.rms_norm.default, x, [fx.shape(x)[-1]], None, eps)
    return None


def _eps(variance: Node, x: Node) -> float | None:
    """eps, if the variance is `mean(x ** 2, -1, keepdim=True) + eps` over a fixed axis."""
    for term, eps in match.sum(variance):
        mean = match.call(term, aten.mean.dim)
        if not mean or not isinstance(eps, float) or match.power(mean["self"]) != match.Power(x, 2):
            continue
        shape = fx.shape(x)
        over_last = shape and mean["dim"] in ([-1], [len(shape) - 1])
        if over_last and mean["keepdim"] and not mean["dtype"] and not fx.is_dynamic(shape[-1]):
            return eps
    return None


# Cases.


@spelled_rms_norm.cases
def _spelled_rms_norm() -> Iterator[Case]:
    x, nodes = randn(2, 3, 4, 5), {"ReciprocalSquareRoot": 1}
    yield Case(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5), x, nodes=nodes)
    yield Case(lambda x: x / ((x * x).mean(-1, True) + 1e-5).sqrt(), x, nodes=nodes, traps=False)
