"""Work that need not be done at run time, or not twice."""

import math
import operator
from collections.abc import Iterator

import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, match, rewrite

aten = torch.ops.aten
_SLACK_BYTES = 16384  # Small tables of positions are worth storing.
_FILLS = {
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), 1),
    **dict.fromkeys((aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.full.default, aten.full_like.default, aten.new_full.default)),
}
_KEEP_A_FILL = (
    *(aten.reshape.default, aten.permute.default, aten.transpose.int, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default),
    *(aten.select.int, aten.slice.Tensor, aten.unfold.default, aten.clone.default),
    aten.index.Tensor,
)
_READ_TABLES = (aten.slice.Tensor, aten.narrow.default, aten.index.Tensor)


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@rewrite()
def constant_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Computes what depends on weights alone: weight norm, transposed weights, position tables.

    It leaves mutable buffers, random ops, dequantization, and results that would swell the file.
    """
    call = node.all_input_nodes[0] if fx.op(node) is operator.getitem else node
    if not fx.dtype(node) or not fx.is_pure(call) or _dequantizes(call):
        return None
    if any(map(fx.is_dynamic, fx.shape(node))) or not fx.tensors(node)[0].numel():
        return None
    if fx.op(call) is aten.as_strided.default:  # A folded constant has other strides.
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


def _dequantizes(node: Node) -> bool:
    return (
        fx.is_quantization(node) and not fx.tensors(node.all_input_nodes[0])[0].is_floating_point()
    )


def _wanted_as_output(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _will_fold(graph: GraphEditor, user: Node) -> bool:
    return all(graph.value(n) is not None for n in user.all_input_nodes)


def fill_value(graph: GraphEditor, node: Node) -> torch.Tensor | None:
    """The one number that a tensor holds throughout, if that is plain to see."""
    constant = graph.value(node)
    if constant is not None:
        return constant.reshape(()) if constant.numel() == 1 else None
    if fx.op(node) not in _FILLS:
        return None
    number = fx.arguments(node).get("fill_value", _FILLS[fx.op(node)])
    if not isinstance(number, int | float):
        return None
    return torch.full((), number, dtype=fx.dtype(node))


@rewrite()
def fill_folding(graph: GraphEditor, node: Node) -> Node | None:
    """What is computed from a tensor full of one number is such a tensor too, at any size."""
    if not fx.dtype(node) or not fx.is_pure(node) or "unbacked_bindings" in node.meta:
        return None
    number = _fill_of_result(graph, node)
    if number is None or number.is_complex():
        return None
    sizes = [graph.size(node, dim) for dim in range(len(fx.shape(node)))]
    if None in sizes:
        return None
    return graph.call(aten.full.default, sizes, number.item(), dtype=fx.dtype(node))


def _fill_of_result(graph: GraphEditor, node: Node) -> torch.Tensor | None:
    tensors = [n for n in node.all_input_nodes if fx.dtype(n)]
    number = fill_value(graph, tensors[0]) if tensors else None
    if number is None or fx.op(node) in _KEEP_A_FILL:
        return number
    if number.is_floating_point():  # XNNPACK takes such work, and a sum of them would round.
        return None
    if named := match.call(node, aten.sum.dim_IntList):
        shape = fx.shape(named["self"])
        sizes = [shape[dim] for dim in named["dim"] or ()] if shape else []
        if not sizes or any(map(fx.is_dynamic, sizes)) or named["dtype"]:
            return None
        return number.long() * math.prod(sizes)
    if torch.Tag.pointwise not in fx.op(node).tags:
        return None
    known = {}
    for operand in node.all_input_nodes:
        value = fill_value(graph, operand)
        if value is None:
            return None
        # A tensor with axes decides the result's dtype over one without.
        known[operand] = value.reshape([1] * len(fx.shape(operand)))
    args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
    return fx.op(node)(*args, **kwargs)


@rewrite()
def shared_work(graph: GraphEditor, node: Node) -> Node | None:
    """Calls that repeat an earlier one, as masks and positions do in each layer, use its result."""
    on_sizes = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
    if not (fx.is_pure(node) or (on_sizes and fx.op(node) is not operator.getitem)):
        return None
    if fx.is_quantization(node) or _wanted_as_output(node):
        return None
    args = node.args
    if fx.op(node) is aten.copy.default and _are_alike(node, args[1]):
        return node.all_input_nodes[-1]  # Each layer may keep a copy of one position.
    if fx.op(node) in _READ_TABLES and graph.value(args[0]) is not None:
        args = (_first_equal(graph, node.all_input_nodes[0]), *args[1:])
    first = graph.once((node.target, repr(args), repr(node.kwargs)), lambda: node)
    return None if first is node else first


def _are_alike(node: Node, other: object) -> bool:
    """For single whole numbers."""
    if not isinstance(other, Node) or fx.dtype(node) not in (torch.int64, torch.int32):
        return False
    return fx.dtype(other) == fx.dtype(node) and fx.shape(other) == fx.shape(node) == ()


def _first_equal(graph: GraphEditor, table: Node) -> Node:
    """Layers often hold copies of one mask or position table."""
    alike = graph.once((fx.shape(table), fx.dtype(table)), list[Node])
    alike.append(table)
    return next(n for n in alike if n is table or _bits(graph, n).equal(_bits(graph, table)))


def _bits(graph: GraphEditor, table: Node) -> torch.Tensor:
    """0.0 equals -0.0, but their reciprocals differ."""
    data = graph.value(table)
    assert data is not None
    return data.contiguous().flatten().view(torch.uint8)


# Cases.


@constant_folding.cases
def _constant_folding() -> Iterator[Case]:
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    table = randn(1, 3, 9, 9)
    yield Case(normed, randn(2, 3, 4, 5), nodes={"Conv2d": 1, "Multiply": 0})
    yield Case(
        lambda x: x + nn.functional.interpolate(table, (4, 5), mode="bicubic"), randn(2, 3, 4, 5)
    )


@fill_folding.cases
def _fill_folding() -> Iterator[Case]:
    def patch_mask(x: torch.Tensor) -> torch.Tensor:
        seen = torch.ones(x.shape[0], 8, dtype=torch.bool).unfold(1, 2, 2).sum(-1)
        return x * (seen > 1) + seen

    rows = {0: Dim("rows", max=9)}
    yield Case(patch_mask, randn(3, 4), more=[randn(5, 4)], dynamic=rows)


@shared_work.cases
def _shared_work() -> Iterator[Case]:
    yield Case(lambda x: x.cumsum(1).sin() + x.cumsum(1), randn(3, 4), may_stay=["cumsum"])
