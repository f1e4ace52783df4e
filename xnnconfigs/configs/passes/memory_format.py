"""Channels-last tensors, which most fallback kernels read as if they were contiguous."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.strides import is_channels_last, stores_channels_last
from xnnconfigs.compat.names import is_contiguous_or_false
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten
# The families of ops whose kernels know the layout.
_AWARE = ("clone", "_to_copy", "conv", "as_strided", "upsample", "_native_batch_norm")


@rewrite(phase="legalize")
def contiguous_operands(graph: GraphEditor, node: Node) -> Node | None:
    """Makes a channels-last operand contiguous for an op that moves or combines its elements.

        flip(x)  ->  channels_last(flip(contiguous(x)))

    Inside a delegate these copies cost nothing.
    """
    # index_fill decomposes into a copy of its operand's strides, for which there is no kernel.
    if fx.base_name(node) == "index_fill" and _is_turned(node):
        x, *others = node.args
        x = graph.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        return graph.call(fx.op(node), x, *others, **node.kwargs)
    operands = [operand for operand in node.all_input_nodes if is_channels_last(operand)]
    if not operands or not _reads_by_position(node, operands):
        return None
    if not stores_channels_last(graph, node):
        return None  # Such strides come from a permute, which ExecuTorch turns into a copy.

    def contiguous(operand: Node) -> Node:
        if operand not in operands or graph.value(operand) is not None:
            return operand
        return graph.call(aten.clone.default, operand, memory_format=torch.contiguous_format)

    args, kwargs = map_arg((node.args, node.kwargs), contiguous)
    result = graph.call(fx.op(node), *args, **kwargs)
    if is_channels_last(node) and not fx.op(node).is_view:
        return graph.call(aten.clone.default, result, memory_format=torch.channels_last)
    return result


def _is_turned(node: Node) -> bool:
    return not is_contiguous_or_false(fx.tensors(node.all_input_nodes[0])[0])


def _reads_by_position(node: Node, channels_last: list[Node]) -> bool:
    if not fx.is_pure(node) or not fx.tensors(node) or fx.base_name(node).startswith(_AWARE):
        return False
    if any(map(fx.is_quantization, (node, *node.all_input_nodes))):
        return False  # A quantized kernel needs its dequantize next to it.
    with_axes = [n for n in node.all_input_nodes if fx.dtype(n) and fx.shape(n)]
    return torch.Tag.pointwise not in fx.op(node).tags or with_axes != channels_last


# Cases.


@contiguous_operands.cases
def _contiguous_operands() -> Iterator[Case]:
    x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    yield values_only(
        lambda x: (x.flip(1), x[:, None], x.topk(2, 1)[0], x.cumsum(2).sin()), x, delegates=1
    )
