"""RMS norm that a model decomposes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.algebra import factors_of
from xnnconfigs.analysis.dtypes import before_widening

aten = torch.ops.aten
_LEAST_GAIN = 1e-9


@dataclass(frozen=True)
class _SumOfSquares:
    """`scale * sum(x ** 2, axes) + eps`."""

    x: Node
    reduction: Node
    scale: float
    eps: float


@rewrite(aten.mul.Tensor, aten.div.Tensor, requires=["rms_norm"], phase="fuse")
def spelled_rms_norm(graph: GraphEditor, node: Node) -> Node | None:
    """A decomposed RMS norm becomes one op, whatever the order of its factors.

    weight * x * rsqrt(mean(x ** 2, -1) + eps)  ->  rms_norm(x, eps) * weight
    """
    for variance, exponent in factors_of(node).powers.items():
        found = _sum_of_squares(variance) if exponent == -0.5 else None
        if not found:
            continue
        x, narrow = found.x, before_widening(found.x)
        product = factors_of(node, (x, narrow, variance))
        others = {n: power for n, power in product.powers.items() if n is not variance}
        if others.pop(x if x in others else narrow, 0) != 1 or set(others.values()) - {1, -1}:
            continue
        if not _LEAST_GAIN < abs(product.coefficient) < 1 / _LEAST_GAIN:
            raise Refusal("not fused as RMS norm: its gain is 0, not finite, or extreme")
        width = _checked_width(found, node)
        gain = found.scale * (1 if fx.op(found.reduction) is aten.mean.dim else width)
        result = graph.call(aten.rms_norm.default, x, [width], None, found.eps / gain)
        if abs((number := product.coefficient * gain**-0.5) - 1) > 1e-7:
            result = graph.call(aten.mul.Tensor, result, number)
        for factor, power in others.items():
            result = graph.call(aten.mul.Tensor if power == 1 else aten.div.Tensor, result, factor)
        return result
    return None


def _sum_of_squares(variance: Node) -> _SumOfSquares | None:
    for term, eps in match.sum(variance):
        product = factors_of(term) if isinstance(eps, float) else None
        if (
            not product
            or len(product.powers) != 1
            or not _LEAST_GAIN < product.coefficient < 1 / _LEAST_GAIN
        ):
            continue
        ((reduction, exponent),) = product.powers.items()
        norm = match.call(reduction, aten.linalg_vector_norm.default)
        if norm and norm["ord"] == exponent == 2:
            return _SumOfSquares(norm["self"], reduction, product.coefficient, eps)
        total = match.call(reduction, aten.mean.dim, aten.sum.dim_IntList)
        square = match.power(total["self"]) if total and exponent == 1 else None
        if square and square.exponent == 2:
            return _SumOfSquares(square.base, reduction, product.coefficient, eps)
    return None


def _checked_width(found: _SumOfSquares, node: Node) -> int:
    named, shape = fx.arguments(found.reduction), fx.shape(found.x)
    axes, prefix = list(named["dim"] or range(len(shape))), "not fused as RMS norm:"
    if axes != [len(shape) - 1]:
        raise Refusal(f"{prefix} the mean is over axis {', '.join(map(str, axes))}")
    if not named["keepdim"]:
        raise Refusal(f"{prefix} the mean drops its axis")
    if fx.is_dynamic(shape[-1]):
        raise Refusal(f"{prefix} the last axis is dynamic", Cause.DYNAMIC_SHAPE)
    if not fx.dtype(found.x) == fx.dtype(found.reduction) == fx.dtype(node):
        raise Refusal(f"{prefix} it scales {fx.dtype(found.x)} to {fx.dtype(node)}", Cause.DTYPE)
    return shape[-1]


# Cases.


@spelled_rms_norm.cases
def _spelled_rms_norm() -> Iterator[Case]:
    x, nodes = randn(2, 3, 4, 5), {"ReciprocalSquareRoot": 1}
    yield Case(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5), x, nodes=nodes)
    yield Case(lambda x: x / ((x * x).mean(-1, True) + 1e-5).sqrt(), x, nodes=nodes, traps=False)
