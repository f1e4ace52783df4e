"""When the order of a tensor's elements in memory can be seen."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.graph import Facts

aten = torch.ops.aten
_READ_STRIDES = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)


def is_channels_last(node: Node) -> bool:
    if not fx.dtype(node) or len(fx.shape(node)) != 4 or fx.data_sizes(node):
        return False
    return bool(fx.tensors(node)[0].dim_order() == (0, 2, 3, 1))


def stores_channels_last(graph: Facts, member: Node) -> bool:
    """Whether the file will hold such a tensor. A permute alone becomes a contiguous copy."""

    def is_stored_so(node: Node) -> bool:
        layout = node.kwargs.get("memory_format")
        is_given_so = node.op == "placeholder" and is_channels_last(node)
        return is_given_so or layout is torch.channels_last

    return graph.once("channels last", lambda: any(map(is_stored_so, member.graph.nodes)))


def strides_matter(graph: Facts, member: Node) -> bool:
    """Whether a copy into another order could change what the program gives."""
    are_read = graph.once(
        "reads strides", lambda: any(fx.op(node) in _READ_STRIDES for node in member.graph.nodes)
    )
    return are_read or stores_channels_last(graph, member)


def viewed(node: Node) -> Node | None:
    """The tensor that a view, or one part of a split, shares its memory with."""
    view = node.all_input_nodes[0] if fx.op(node) is operator.getitem else node
    return view.all_input_nodes[0] if getattr(fx.op(view), "is_view", False) else None


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of the storage lie from the first one to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def memory_order(tensor: torch.Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def holds(tensor: torch.Tensor, offset: int, span: int) -> bool:
    """Whether its elements lie without gaps, and cover that part of its storage."""
    if not all(isinstance(number, int) for number in (*tensor.shape, *tensor.stride())):
        return False
    expected = 1
    for dim in reversed(memory_order(tensor)):
        if tensor.size(dim) > 1 and tensor.stride(dim) != expected:
            return False
        expected *= tensor.size(dim)
    return bool(0 <= offset - tensor.storage_offset() <= expected - span)
