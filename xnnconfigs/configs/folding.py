"""Work that need not be done at run time, or not twice."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import GraphEditor, fx, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten
_SLACK_BYTES = 16384  # Small tables of positions are worth storing.
_FILLS = {"ones": 1, "zeros": 0, "full": None}
_KEEP_A_FILL = frozenset(
    "reshape permute transpose unsqueeze squeeze expand select slice unfold clone index".split()
)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@rewrite()
def constant_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Computes what depends on weights alone: weight norm, transposed weights, position tables.

    It leaves mutable buffers, random ops, dequantization, and results that would swell the file.
    """
    call = node.all_input_nodes[0] if fx.op(node) is operator.getitem else node
    if not fx.dtype(node) or not fx.is_pure(call) or fx.base_name(call).startswith("dequantize"):
        return None
    if any(map(fx.is_dynamic, fx.shape(node))) or not fx.tensors(node)[0].numel():
        return None
    if _wanted_as_output(node) or any(graph.value(n) is None for n in call.all_input_nodes):
        return None
    # A weight that others still read at run time stays in the file, and frees nothing.
    freed = [n for n in call.all_input_nodes if all(_will_fold(graph, user) for user in n.users)]
    if _bytes(fx.tensors(node)) > _bytes([t for n in freed for t in fx.tensors(n)]) + _SLACK_BYTES:
        return None
    args, kwargs = map_arg((call.args, call.kwargs), graph.value)
    result = fx.op(call)(*args, **kwargs)
    return graph.constant(result if call is node else result[node.args[1]], like=call)


def _wanted_as_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _will_fold(graph: GraphEditor, user: Node) -> bool:
    return all(graph.value(n) is not None for n in user.all_input_nodes)


@constant_folding.cases
def _constant_folding() -> Iterator[Case]:
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    table = randn(1, 3, 9, 9)
    yield Case(normed, randn(2, 3, 4, 5), nodes={"Conv2d": 1, "Multiply": 0})
    yield Case(
        lambda x: x + nn.functional.interpolate(table, (4, 5), mode="bicubic"), randn(2, 3, 4, 5)
    )


def fill_value(graph: GraphEditor, node: Any) -> torch.Tensor | None:
    """The one number that a tensor holds throughout, if that is plain to see."""
    constant, name = graph.value(node), fx.base_name(node)
    if constant is not None:
        return constant.reshape(()) if constant.numel() == 1 else None
    name = name.removeprefix("new_").removesuffix("_like")
    number = fx.arguments(node).get("fill_value", _FILLS[name]) if name in _FILLS else None
    return torch.tensor(number).to(fx.dtype(node)) if isinstance(number, int | float) else None


@rewrite()
def fill_folding(graph: GraphEditor, node: Node) -> Node | None:
    """What is computed from a tensor full of one number is such a tensor too, at any size."""
    tensors = [n for n in node.all_input_nodes if fx.dtype(n)]
    if (
        not tensors
        or not fx.dtype(node)
        or not fx.is_pure(node)
        or "unbacked_bindings" in node.meta
    ):
        return None
    number = fill_value(graph, tensors[0])
    if number is None:
        return None
    if fx.op(node) is aten.sum.dim_IntList and not number.is_floating_point():
        for size in (fx.shape(tensors[0])[dim] for dim in fx.arguments(node)["dim"] or ()):
            if fx.is_dynamic(size):
                return None
            number = number * size
        number = number if fx.arguments(node)["dim"] else None
    elif torch.Tag.pointwise in fx.op(node).tags and not number.is_floating_point():
        known = {n: fill_value(graph, n) for n in node.all_input_nodes}
        if any(value is None for value in known.values()):
            return None
        number = fx.op(node)(*map_arg(node.args, known.get), **node.kwargs)
    elif fx.base_name(node) not in _KEEP_A_FILL:
        return None
    sizes = [graph.size(node, dim) for dim in range(len(fx.shape(node)))]
    if number is None or None in sizes:
        return None
    return graph.call(aten.full.default, sizes, number.item(), dtype=fx.dtype(node))


@fill_folding.cases
def _fill_folding() -> Iterator[Case]:
    def patch_mask(x: torch.Tensor) -> torch.Tensor:
        seen = torch.ones(x.shape[0], 8, dtype=torch.bool).unfold(1, 2, 2).sum(-1)
        return x * (seen > 1) + seen

    rows = {0: Dim("rows", max=9)}
    yield Case(patch_mask, randn(3, 4), more=[randn(5, 4)], dynamic=rows)


@rewrite()
def shared_work(graph: GraphEditor, node: Node) -> Node | None:
    """Calls that repeat an earlier one, as masks and positions do in each layer, use its result."""
    on_sizes = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) and not fx.tensors(
        node
    )
    if not (fx.is_pure(node) or (on_sizes and fx.op(node) is not operator.getitem)):
        return None
    if fx.is_quantization(node) or _wanted_as_output(node):
        return None
    args = node.args
    if fx.base_name(node) in ("slice", "narrow", "index") and graph.value(args[0]) is not None:
        args = (_first_equal(graph, node.all_input_nodes[0]), *args[1:])
    first = graph.once((node.target, repr(args), repr(node.kwargs)), lambda: node)
    return None if first is node else first


def _first_equal(graph: GraphEditor, table: Node) -> Node:
    """Layers often hold copies of one mask or position table."""
    alike = graph.once((fx.shape(table), fx.dtype(table)), list)
    alike.append(table)
    data: Any = graph.value(table)
    return next(n for n in alike if n is table or data.equal(graph.value(n)))


@shared_work.cases
def _shared_work() -> Iterator[Case]:
    yield Case(lambda x: x.cumsum(1).sin() + x.cumsum(1), randn(3, 4), may_stay=["cumsum"])
