"""Where one huge value, or a NaN, cannot occur or cannot be told from its neighbours.

A transform that mixes neighbouring pixels spreads the rounding error of such a value over them.
"""

import operator

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx, match
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES, sources_of_axis
from xnnconfigs.analysis.batch_norms import BATCH_NORM
from xnnconfigs.analysis.constants import contents, is_constant, scalar
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.analysis.layers import convolution_of, is_layer, linear_of
from xnnconfigs.core import marks

aten = torch.ops.aten

_BYTES = (torch.uint8, torch.int8, torch.bool)
_LARGEST_CONSTANT = 1e4
_MEANS = (aten.mean.dim, aten.adaptive_avg_pool2d.default, aten.sum.dim_IntList)
_GLOBAL_POOLS = (*_MEANS, aten.amax.default, aten.adaptive_max_pool2d.default)
_WINDOWS = (aten.max_pool2d.default, aten.avg_pool2d.default)
# A huge value stays huge in some channel behind these.
_UNSATURATED = (
    *(aten.relu.default, aten.leaky_relu.default, aten.prelu.default, aten.elu.default),
    *(aten.silu.default, aten.gelu.default, aten.mish.default, aten.hardswish.default),
    *(aten.add.Tensor, aten.sub.Tensor, aten.clone.default, aten._to_copy.default),
    *(BATCH_NORM, operator.getitem, aten.cat.default),
)
_MODERATE = (
    *(*_UNSATURATED, *_GLOBAL_POOLS, *_WINDOWS, *RESHAPES, *PERMUTES, aten.mul.Tensor),
    *(aten.relu6.default, aten.hardtanh.default, aten.clamp.default, aten.rsub.Scalar),
    *(aten.sigmoid.default, aten.hardsigmoid.default, aten.tanh.default, aten.softplus.default),
    *(aten.group_norm.default, aten.instance_norm.default, aten.layer_norm.default),
    *(aten.rms_norm.default, aten.softmax.int, aten.scaled_dot_product_attention.default),
    *(aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec),
    *(aten.pixel_shuffle.default, aten.pixel_unshuffle.default, aten.pad.default),
    *(aten.max_pool2d_with_indices.default, aten.stack.default, aten.roll.default),
)


def bounded(facts: Facts, graph: Graph) -> set[Node]:
    """Returns the tensors that come from bytes or a processor's pixels, by moderate steps."""
    found: set[Node] = set()
    for node in graph.nodes:
        tensors = [n for n in node.all_input_nodes if fx.tensors(n)]
        if fx.dtype(node) in _BYTES or marks.BOUNDED_INPUT.of(node):
            found.add(node)
        elif fx.dtype(node) and is_constant(facts, node):
            if _is_moderate(contents(facts, node)):
                found.add(node)
        elif tensors and found.issuperset(tensors) and _keeps_bounds(facts, node):
            found.add(node)
    return found


def _is_moderate(data: torch.Tensor | None) -> bool:
    if data is None or data.is_complex():
        return False
    return not data.numel() or all(abs(end) <= _LARGEST_CONSTANT for end in data.aminmax())


def _keeps_bounds(facts: Facts, node: Node) -> bool:
    if fx.op(node) is BATCH_NORM:
        return True
    numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)]
    is_a_move = fx.op(node) in (aten.slice.Tensor, aten.select.int)
    if not is_a_move and not all(abs(number) <= _LARGEST_CONSTANT for number in numbers):
        return False
    if quotient := match.call(node, aten.div.Tensor):
        number = scalar(facts, quotient["other"])
        divisor = contents(facts, quotient["other"]) if number is None else torch.tensor(number)
        return divisor is not None and _is_moderate(1 / divisor)
    return is_layer(node) or fx.moves_data(node) or fx.op(node) in _MODERATE


def pooled_whole(graph: Graph) -> set[Node]:
    """Returns the images that reach the results only through a pooling of all their pixels."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = [user for user in node.users if fx.op(user) is not aten.sym_size.int]
        is_image = bool(fx.tensors(node)) and fx.tensors(node)[0].dim() == 4
        if is_image and all(
            _reads_all_pixels(user, node) or (user in found and _passes_each_pixel(user, node))
            for user in readers
        ):
            found.add(node)
    return found


def _reads_all_pixels(reader: Node, image: Node) -> bool:
    if fx.op(reader) in _GLOBAL_POOLS:
        named = fx.arguments(reader)
        if "dim" in named:
            return {2, 3} <= {dim % 4 for dim in named["dim"] or range(4)}
        return list(named["output_size"]) == [1, 1]
    if fx.op(reader) not in RESHAPES or len(fx.shape(reader)) != 2:
        return False
    is_a_row_each = fx.shape(reader)[0] == fx.shape(image)[0]
    linears = [linear_of(user) for user in reader.users]
    return is_a_row_each and all(each and each.x is reader for each in linears)


def _passes_each_pixel(reader: Node, image: Node) -> bool:
    """Whether it neither crops, masks nor saturates, any of which could hide a huge pixel."""
    if found := convolution_of(reader):
        kernel = fx.shape(found.weight)[2:]
        skips = any(step > max(taps, 2) for step, taps in zip(found.stride, kernel, strict=True))
        return found.x is image and not skips and not found.transposed
    if fx.op(reader) in _WINDOWS:
        named = fx.arguments(reader)
        return max(named["stride"] or [1]) <= max(min(named["kernel_size"]), 2)
    for first, second in match.product(reader):
        is_by_channel = not isinstance(second, Node) or set(fx.shape(second)[-2:]) <= {1}
        if first is image and (is_by_channel or set(fx.shape(image)[-2:]) == {1}):
            return True
    if fx.op(reader) is aten.slice.Tensor:
        return all(sources_of_axis(reader, axis) for axis in (-2, -1))
    return fx.op(reader) in (*_UNSATURATED, aten.adaptive_avg_pool2d.default)
