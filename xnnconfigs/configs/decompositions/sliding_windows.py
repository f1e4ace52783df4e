"""im2col and as_strided, as reshapes, slices and unfolds."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.strides import holds, memory_order, span_of, viewed
from xnnconfigs.compat.names import is_contiguous_or_false
from xnnconfigs.configs.samples import values_only
from xnnconfigs.core.errors import LoweringError

aten = torch.ops.aten


@rewrite(aten.im2col.default, requires=["unfold"], phase="decompose")
def image_patches(graph: GraphEditor, node: Node) -> Node | None:
    """Lowers F.unfold for a fixed height and width.

    F.unfold(x, size)  ->  x.unfold(2, ...).unfold(3, ...), reshaped
    """
    x, kernel, dilation, padding, stride = fx.arguments(node).values()
    if any(map(fx.is_dynamic, fx.shape(x)[-2:])):
        raise Refusal("its height or width is dynamic", Cause.DYNAMIC_SHAPE)
    call, rank = graph.call, len(fx.shape(x))
    if any(padding):
        x = call(aten.constant_pad_nd.default, x, [padding[-1]] * 2 + [padding[0]] * 2)
    for dim, pick in ((rank - 2, 0), (rank - 1, -1)):
        span = (kernel[pick] - 1) * dilation[pick] + 1
        x = call(aten.unfold.default, x, dim, span, stride[pick])
        x = call(aten.slice.Tensor, x, -1, 0, span, dilation[pick])
    x = call(aten.permute.default, x, [*range(rank - 2), rank, rank + 1, rank - 2, rank - 1])
    return call(aten.flatten.using_ints, call(aten.flatten.using_ints, x, -2, -1), -4, -2)


@rewrite(aten.as_strided.default, phase="canonicalize")
def strided_views(graph: GraphEditor, node: Node) -> Node | None:
    """Turns as_strided with fixed sizes into reshapes, slices and unfolds.

        x.as_strided([3, 4], [2, 1])  ->  x.flatten().unfold(0, 4, 2)[:3]

    The fallback kernel treats every tensor as contiguous, which eager PyTorch does not.
    """
    x, sizes, strides, offset = fx.arguments(node).values()
    given = fx.tensors(x)[0]
    offset = given.storage_offset() if offset is None else offset
    numbers = (*given.shape, *given.stride(), *sizes, *strides, offset)
    if not all(isinstance(number, int) for number in numbers):
        return _of_storage(graph, node)
    if 0 in (*sizes, *given.shape):
        return None
    offset, span = int(offset), span_of(sizes, strides)
    while not holds(fx.tensors(x)[0], offset, span):
        if not (x := viewed(x)):
            raise Refusal("it reads memory that is no part of its input")
    order, start = memory_order(fx.tensors(x)[0]), offset - fx.tensors(x)[0].storage_offset()
    call = graph.call
    x = call(aten.reshape.default, call(aten.permute.default, x, order), [-1])
    x = call(aten.slice.Tensor, x, 0, start, start + span)
    moving = [dim for dim in range(len(sizes)) if sizes[dim] > 1 and strides[dim]]
    moving.sort(key=lambda dim: -strides[dim])
    for index, dim in enumerate(moving):
        inner = moving[index + 1 :]
        width = span_of([sizes[d] for d in inner], [strides[d] for d in inner])
        if width == strides[dim]:
            x = call(aten.unflatten.int, x, index, [sizes[dim], width])
        else:
            x = call(aten.unfold.default, x, index, width, strides[dim])
    x = call(aten.reshape.default, x, [sizes[dim] for dim in moving])
    x = call(aten.permute.default, x, [moving.index(dim) for dim in sorted(moving)])
    x = call(aten.reshape.default, x, [n if d in moving else 1 for d, n in enumerate(sizes)])
    return call(aten.clone.default, call(aten.expand.default, x, sizes))


def _of_storage(graph: GraphEditor, node: Node) -> Node | None:
    """With dynamic sizes it stays as_strided, of the whole tensor that owns the memory."""
    x, sizes, strides, offset = fx.arguments(node).values()
    base = x
    while whole := viewed(base):
        base = whole
    order = list(fx.tensors(base)[0].dim_order())
    if base is x and order == sorted(order):
        return None
    if offset is None:
        offset = fx.tensors(x)[0].storage_offset()
    if isinstance(offset, torch.SymInt):
        raise LoweringError(
            f"as_strided reads a view whose offset is dynamic ({fx.source_line(node)}). "
            "Pass it the whole tensor and a storage_offset."
        )
    storage = graph.call(aten.permute.default, base, order)
    return graph.call(aten.as_strided.default, storage, sizes, strides, offset)


@rewrite(aten.as_strided_scatter.default, aten.diagonal_scatter.default, phase="canonicalize")
def strided_writes(graph: GraphEditor, node: Node) -> Node | None:
    """Rewrites a write through as_strided or diagonal, for which the runtime has no kernel.

    x.as_strided([2, 2], [4, 1]).copy_(y)  ->  x.flatten()[[0, 1, 4, 5]] = y.flatten()
    """
    call, (x, values, *view) = graph.call, fx.arguments(node).values()
    given = fx.tensors(x)[0]
    if fx.op(node) is aten.diagonal_scatter.default:
        order, count = list(range(given.dim())), call(aten.sym_numel.default, x)
        places = call(aten.reshape.default, call(aten.arange.default, count), graph.sizes(x))
        places = call(aten.diagonal.default, places, *view)
    else:
        order, (sizes, strides, offset) = list(given.dim_order()), view
        if given.storage_offset() or not is_contiguous_or_false(given.permute(order)):
            raise Refusal("the tensor that it writes has gaps in its memory")
        places = call(aten.full.default, [], offset or 0, dtype=torch.int64)
        for size, stride in zip(sizes, strides, strict=True):
            steps = call(aten.mul.Tensor, call(aten.arange.default, size), stride)
            places = call(aten.add.Tensor, call(aten.unsqueeze.default, places, -1), steps)
    stored = call(aten.permute.default, x, order)
    whole, places, values = (
        call(aten.reshape.default, each, [-1])
        for each in (stored, places, graph.cast(values, given.dtype))
    )
    written = call(aten.index_put.default, whole, [places], values)
    written = call(aten.reshape.default, written, graph.sizes(stored))
    return call(aten.permute.default, written, [order.index(dim) for dim in range(len(order))])


# Cases.


@strided_writes.cases
def _strided_writes() -> Iterator[Case]:
    def written(x: torch.Tensor) -> torch.Tensor:
        turned, plain = x.T * 2, x + 1
        turned.as_strided((2, 2), (1, 4)).mul_(3)
        plain[1:].as_strided((2, 3), (5, 1))[1].fill_(7)
        plain.unfold(1, 1, 2).add_(1)
        plain.T.contiguous().as_strided((2,), (3,)).fill_(9)  # It writes a copy.
        return turned + torch.diagonal_scatter(plain, x[0, :3], 1)

    yield values_only(written, randn(4, 4))


@image_patches.cases
def _image_patches() -> Iterator[Case]:
    yield Case(lambda x: F.unfold(x * 2, (3, 2), (2, 1), (1, 2), (1, 3)), randn(2, 3, 8, 9))
    yield Case(lambda x: F.unfold(x * 2, 2, stride=2), randn(3, 8, 9), traps=False)


@strided_views.cases
def _strided_views() -> Iterator[Case]:
    x = randn(6, 8)
    yield Case(lambda x: (x * 2).as_strided((2, 5, 6), (0, 4, 1), 3) * 3, x, traps=False)
    yield Case(lambda x: (x * 2).T.as_strided((4, 3), (1, 8)) * 3, x, traps=False)
    yield Case(lambda x: (x * 2)[2:, 1:3].as_strided((3, 1, 2), (9, 5, 2)) * 3, x, traps=False)
