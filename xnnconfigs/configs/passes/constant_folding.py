"""Work on constants alone is done once, at lowering time."""

import math
import operator
from collections.abc import Iterator

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.constants import called_with
from xnnconfigs.analysis.graph import is_result

aten = torch.ops.aten
_SLACK_BYTES = 16384  # Small tables of positions are worth storing.


@rewrite(phase="fold")
def constant_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Computes ahead of time what depends on weights alone, such as weight norm or position tables.

        linear(x, g * v / v.norm())  ->  linear(x, w)

    It does not fold mutable buffers, random ops, dequantization, or results that would swell the
    file.
    """
    call = node.all_input_nodes[0] if fx.op(node) is operator.getitem else node
    if not fx.dtype(node) or not fx.is_pure(call) or _dequantizes(call):
        return None
    if any(map(fx.is_dynamic, fx.shape(node))) or not fx.tensors(node)[0].numel():
        return None
    if fx.op(call) is aten.as_strided.default:  # A folded constant has other strides.
        return None
    if is_result(node) or not _will_fold(graph, call):
        return None
    # A weight that others still read at run time stays in the file, and frees nothing.
    freed = [n for n in call.all_input_nodes if all(_will_fold(graph, user) for user in n.users)]
    room = sum(value.nbytes for n in freed if (value := graph.value(n)) is not None)
    if math.prod(map(int, fx.shape(node))) * fx.tensors(node)[0].itemsize > room + _SLACK_BYTES:
        return None
    result = called_with(call, graph.value)
    return graph.constant(result if call is node else result[node.args[1]], like=call)


def _dequantizes(node: Node) -> bool:
    return fx.is_quantization(node) and not node.all_input_nodes[0].meta["val"].is_floating_point()


def _will_fold(graph: GraphEditor, user: Node) -> bool:
    return all(graph.value(n) is not None for n in user.all_input_nodes)


# Cases.


@constant_folding.cases
def _constant_folding() -> Iterator[Case]:
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    x, table = randn(2, 3, 4, 5), randn(1, 3, 9, 9)
    yield Case(normed, x, nodes={"Conv2d": 1, "Multiply": 0})
    yield Case(lambda x: x + nn.functional.interpolate(table, (4, 5), mode="bicubic"), x)
