"""scatter_reduce, from the scatter, scatter_add and topk kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor, randn
from torch.fx import Node

import xnnconfigs
from xnnconfigs import Case, Cause, Config, GraphEditor, Refusal, fx

_HALVES = (torch.float16, torch.bfloat16)


def _largest(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The kernel writes in order, so of sorted values the largest, or a NaN, is the one to stay."""
    values, order = source.topk(source.shape[dim], dim, largest=False)
    return x.scatter(dim, index.gather(dim, order), values)


def _product(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    zeros = torch.zeros_like(x, dtype=torch.float64)
    size = zeros.scatter_add(dim, index, source.double().abs().log()).exp()
    negatives = zeros.scatter_add(dim, index, (source < 0).double())
    return (size * (1 - 2 * negatives.remainder(2))).to(x.dtype)


def _reduced(
    x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, has_self: bool
) -> Tensor:
    if x.dtype in _HALVES:
        return _reduced(x.float(), dim, index, source.float(), kind, has_self).to(x.dtype)
    if kind == "amin":
        opposite = torch.neg if x.is_floating_point() else torch.bitwise_not
        return opposite(_reduced(opposite(x), dim, index, opposite(source), "amax", has_self))
    if kind == "amax":
        largest = _largest(x, dim, index, source)
        return torch.maximum(x, largest) if has_self else largest
    if kind == "prod":
        return (x if has_self else x.scatter(dim, index, 1)) * _product(x, dim, index, source)
    total = (x if has_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)
    if kind == "sum":
        return total
    counts = torch.full_like(x, int(has_self)).scatter_add(dim, index, torch.ones_like(source))
    return torch.div(
        total, counts.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor"
    )


@xnnconfigs.rewrite(torch.ops.aten.scatter_reduce.two, name="scatter.reduce", phase="expose")
def scatter_reduce(graph: GraphEditor, node: Node) -> Node | None:
    """Computes scatter_reduce with sum, mean, amax, amin or prod."""
    x, dim, index, source, kind, has_self = fx.arguments(node).values()
    example = fx.tensors(x)[0]
    if not example.dim() or example.is_complex() or example.dtype == torch.bool:
        raise Refusal("it takes real numbers along at least one axis", Cause.DTYPE)
    if kind == "prod" and not example.is_floating_point():
        raise Refusal("it multiplies integers", Cause.DTYPE, "Convert them to floats first.")
    for axis, size in enumerate(fx.shape(index)):
        if size != fx.shape(source)[axis]:
            source = graph.call(
                torch.ops.aten.slice.Tensor, source, axis, 0, graph.size(index, axis)
            )
    return graph.trace(_reduced, x, dim, graph.cast(index, torch.int64), source, kind, has_self)


@scatter_reduce.cases
def _cases() -> Iterator[Case]:
    def several(x: Tensor, index: Tensor, source: Tensor) -> list[Tensor]:
        kinds = ["sum", "mean", "amax", "amin", *["prod"] * x.is_floating_point()]
        return [
            x.scatter_reduce(0, index, source, kind, include_self=has_self)
            for kind in kinds
            for has_self in (True, False)
        ]

    first, *more = ((randn(6, 3), torch.randint(5, (n, 3)), randn(n, 3)) for n in (9, 20, 1, 0))
    more[0][2][3:5, 0] = torch.tensor([torch.nan, torch.inf])
    edges = {0: torch.export.Dim("edges", max=20)}
    yield Case(
        several, first, more=more, dynamic=[None, edges, edges], may_stay=None, delegates=None
    )
    integers = torch.randint(-9, 9, (4, 3)), torch.randint(4, (5, 2)), torch.randint(-9, 9, (7, 3))
    yield Case(several, integers, delegates=None)


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [scatter_reduce]
