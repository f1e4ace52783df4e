"""Random draws, from the two that the runtime has kernels for: rand and randn."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.configs.samples import values_only
from xnnconfigs.core.dtypes import HALVES

aten = torch.ops.aten
_NORMAL = (
    *(aten.randn_like.default, aten.normal_functional.default, aten.normal.float_float),
    *(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor),
)
_UNIFORM = (aten.rand.default, aten.rand_like.default, aten.uniform.default)


@rewrite(aten.multinomial.default, phase="decompose")
def multinomial(graph: GraphEditor, node: Node) -> Node | None:
    """Computes multinomial as a race of exponential waiting times, from the runtime's rand.

    multinomial(p, n)  ->  topk(p / -log(rand), n).indices
    """
    call, (weights, count, replacement, _) = graph.call, fx.arguments(node).values()
    sizes = graph.sizes(weights)
    weights = graph.cast(weights, torch.float32)
    if replacement:
        weights, sizes = call(aten.unsqueeze.default, weights, -2), [*sizes[:-1], count, sizes[-1]]
    speeds = call(aten.div.Tensor, weights, _waits(graph, call(aten.rand.default, sizes)))
    if replacement:
        return call(aten.argmax.default, speeds, -1)
    return call(operator.getitem, call(aten.topk.default, speeds, count), 1)


def _waits(graph: GraphEditor, uniform: Node) -> Node:
    """Exponential noise, which is above 0 and finite."""
    logarithm = graph.call(aten.log.default, graph.call(aten.clamp.default, uniform, 1e-30))
    return graph.call(aten.clamp.default, graph.call(aten.neg.default, logarithm), 1e-10)


@rewrite(*_NORMAL, *_UNIFORM, aten.exponential.default, phase="decompose")
def noise(graph: GraphEditor, node: Node) -> Node | None:
    """Computes randn_like, rand_like, normal, uniform_ and exponential_ from rand and randn.

    x.exponential_(rate)  ->  -log(rand(x.shape)) / rate
    """
    call, named, dtype = graph.call, fx.arguments(node), fx.tensors(node)[0].dtype
    if not dtype.is_floating_point or (fx.op(node) is aten.rand.default and dtype not in HALVES):
        return None
    draw = aten.randn.default if fx.op(node) in _NORMAL else aten.rand.default
    result = call(draw, graph.sizes(node), dtype=torch.float32)
    scale, shift = named.get("std", 1), named.get("mean", 0)
    if fx.op(node) is aten.uniform.default:
        scale, shift = named["to"] - named["from"], named["from"]
    if fx.op(node) is aten.exponential.default:
        result, scale = _waits(graph, result), 1 / named["lambd"]
    if scale != 1:
        result = call(aten.mul.Tensor, result, scale)
    if shift != 0:
        result = call(aten.add.Tensor, result, shift)
    if fx.op(node) in _UNIFORM and scale > 0 and (dtype in HALVES or (scale, shift) != (1, 0)):
        end = torch.tensor(scale + shift, dtype=dtype)  # Rounding must not reach it.
        result = call(aten.clamp.default, result, None, end.nextafter(end * 0 - torch.inf).item())
    if fx.op(node) is aten.exponential.default and dtype == torch.float16:
        result = call(aten.clamp.default, result, 2.0**-24)  # Nor may this be rounded to 0.
    return graph.cast(result, dtype)


# Cases.


@noise.cases
def _noise() -> Iterator[Case]:
    def moments(x: torch.Tensor) -> torch.Tensor:
        """Rounded so far that no draw moves them."""
        draws = [torch.randn_like(x), torch.rand_like(x) * 2, torch.empty_like(x).exponential_(0.5)]
        draws += [x.clone().uniform_(1, 5), torch.normal(x + 1, 2.0), x.clone().normal_(3, 1)]
        return torch.stack([torch.stack([d.mean(), d.std()]) for d in draws]).add(0.25).floor()

    yield Case(
        moments, torch.zeros(200, 200), may_stay=["rand", "randn"], delegates=None, traps=False
    )
    yield values_only(lambda x: torch.rand_like(x).float().max() < 1, torch.zeros(300, 300).half())


@multinomial.cases
def _multinomial() -> Iterator[Case]:
    def certain(p: torch.Tensor) -> list[torch.Tensor]:
        return [p.multinomial(1), p.multinomial(3, replacement=True), p[0].multinomial(1)]

    yield Case(certain, torch.eye(4)[1:], may_stay=["rand", "topk"], delegates=None, traps=False)
