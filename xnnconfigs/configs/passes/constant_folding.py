"""Work on constants alone is done once, at lowering time."""

import operator
from collections.abc import Iterator

import torch
from torch import nn, randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.graph import is_result

aten = torch.ops.aten
_SLACK_BYTES = 16384  # Small tables of positions are worth storing.


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@rewrite(phase="fold")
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
    if is_result(node) or any(graph.value(n) is None for n in call.all_input_nodes):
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


def _will_fold(graph: GraphEditor, user: Node) -> bool:
    return all(graph.value(n) is not None for n in user.all_input_nodes)


# Cases.


@constant_folding.cases
def _constant_folding() -> Iterator[Case]:
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    table = randn(1, 3, 9, 9)
    yield Case(normed, randn(2, 3, 4, 5), nodes={"Conv2d": 1, "Multiply": 0})
    yield Case(
        lambda x: x + nn.functional.interpolate(table, (4, 5), mode="bicubic"), randn(2, 3, 4, 5)
    )
