"""The bytes of an int8 cache become floats inside the delegate."""

import torch
from torch.fx import Node
from torch.fx.node import Argument

from xnnconfigs import Builder, GraphEditor, Value, composite, fx
from xnnconfigs.core.dtypes import FLOATS

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
DEQUANTIZE = (decomposed.dequantize_per_token.default, decomposed.dequantize_per_tensor.default)
_BYTES = (torch.int8, torch.uint8)


def _cache_codes(integers: torch.Tensor) -> torch.Tensor:
    return integers.float()


@composite(_cache_codes)
def cache_codes(b: Builder, integers: Value) -> Value:
    """Widens the part of an int8 cache that attention reads."""
    return b.from_bytes(integers)


def in_floats(graph: GraphEditor, node: Node) -> Node:
    """The same, in ops that a delegate takes, if the node makes floats of bytes."""
    coded = [n for n in node.all_input_nodes if fx.dtype(n) in _BYTES]
    if fx.dtype(node) not in FLOATS or not coded:
        return node
    if fx.op(node) in DEQUANTIZE:
        integers, scale, zero_point = (widened(graph, operand) for operand in node.args[:3])
        result = graph.call(
            aten.mul.Tensor, graph.call(aten.sub.Tensor, integers, zero_point), scale
        )
    elif fx.op(node) is aten._to_copy.default:
        result = graph.fuse(cache_codes, coded[0])
    elif fx.op(node) in (aten.mul.Tensor, aten.div.Tensor, aten.sub.Tensor):
        result = graph.call(fx.op(node), *(widened(graph, x) for x in node.args), **node.kwargs)
    else:
        return node
    return graph.cast(result, fx.dtype(node))


def widened(graph: GraphEditor, x: Argument) -> Argument:
    if not isinstance(x, Node) or fx.dtype(x) in (torch.float32, None):
        return x
    if fx.dtype(x) in _BYTES:
        return graph.fuse(cache_codes, x)
    # torch's dequantize wants float64 scales and int64 zero points, which no cache stores.
    if fx.op(x) is aten._to_copy.default and fx.dtype(x) in (torch.float64, torch.int64):
        source = x.all_input_nodes[0]
        if fx.dtype(source) in _BYTES or fx.dtype(x) == torch.float64:
            return widened(graph, source)
    return graph.call(aten._to_copy.default, x, dtype=torch.float32)
