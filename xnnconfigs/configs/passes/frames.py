"""A camera's frame of bytes goes straight into the delegate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES, sources_of_axis
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.layers import CONVOLUTIONS, convolution_of
from xnnconfigs.configs.quantized.convolutions import with_weights
from xnnconfigs.configs.samples import Net

aten = torch.ops.aten
_PICKS = (aten.slice.Tensor, aten.flip.default, aten.index.Tensor, aten.index_select.default)
_VIEWS = (*RESHAPES, *PERMUTES, aten.slice.Tensor, aten.clone.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_MOST_CHANNELS = 4


@rewrite(aten._to_copy.default, *_ARITHMETIC, phase="fold")
def early_float(graph: GraphEditor, node: Node) -> Node | None:
    """Casts bytes to floats before they are rearranged, so that the rearranging is delegated too.

        float(permute(frame[..., :3]))  ->  permute(float(frame)[..., :3])

    A crop that keeps less than half of the frame stays on the bytes.
    """
    first: Any = node.args[0]
    if not _is_bytes(first) or fx.dtype(node) != torch.float32:
        return None
    moves, x = [], first
    while fx.op(x) in (*_VIEWS, *_PICKS) and _keeps_most(x):
        moves.append(x)
        x = x.all_input_nodes[0]
    is_cast = fx.op(node) is aten._to_copy.default
    if x.op != "placeholder" or graph.is_state(x) or graph.value(x) is not None:
        return None
    if is_cast and (not moves or "memory_format" in node.kwargs):
        return None
    x = graph.call(aten._to_copy.default, x, dtype=torch.float32)
    for step in [*reversed(moves), *([] if is_cast else [node])]:
        x = graph.call(fx.op(step), x, *step.args[1:], **step.kwargs)
    return x


def _is_bytes(operand: object) -> bool:
    return isinstance(operand, Node) and fx.dtype(operand) == torch.uint8


def _keeps_most(move: Node) -> bool:
    sizes = zip(fx.shape(move), fx.shape(move.all_input_nodes[0]), strict=False)
    return fx.op(move) not in _PICKS or all(
        new == old or (not fx.is_dynamic(new + old) and 2 * new >= old) for new, old in sizes
    )


@dataclass
class _FrameChannels:
    """What a convolution's input channels are: `frame[picked] * scale + offset`."""

    picked: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor


@rewrite(*CONVOLUTIONS, phase="fold")
def frame_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Folds a camera frame's channel order, scale, mean and deviation into the first convolution.

        conv((bgr(frame) / 255 - mean) / std, w, b)  ->  conv(frame, w', b')

    If the convolution pads, one subtraction stays, since the padding must not get the mean.
    """
    found = convolution_of(node)
    weight = graph.value(found.weight) if found else None
    if not found or weight is None or found.groups > 1 or found.transposed:
        return None
    bias = graph.value(found.bias) if found.bias else torch.zeros(len(weight))
    count, axis = weight.shape[1], 1 - weight.dim()
    if bias is None or count > _MOST_CHANNELS or weight.dtype != torch.float32:
        return None
    ones = torch.ones(count, dtype=torch.float64)
    channels = _FrameChannels(torch.arange(count), scale=ones, offset=ones * 0)
    moves, x, has_folded = [], found.x, False
    while not (fx.op(x) is aten._to_copy.default and _is_bytes(x.args[0])):
        if _take_in(graph, x, axis, channels):
            has_folded = True
        elif fx.op(x) in _VIEWS and (axes := sources_of_axis(x, axis)):
            moves.append(x)
            axis = axes[x.all_input_nodes[0]]
        else:
            return None
        x = x.all_input_nodes[0]
    width, shift = fx.shape(x)[axis], channels.offset / channels.scale
    if not has_folded or fx.is_dynamic(width) or width > _MOST_CHANNELS:
        return None
    pads = any(found.padding) or any(found.extra_pad)
    if not shift.isfinite().all() or len(channels.picked.unique()) < count:
        return None
    along = [-1, *[1] * (weight.dim() - 2)]
    if pads and shift.any():
        shifts = torch.zeros(width).index_copy(0, channels.picked, shift.float())
        x = graph.call(aten.add.Tensor, x, graph.constant(shifts.view(-1, *[1] * (-axis - 1))))
    else:
        bias = bias + (weight * channels.offset.view(along)).flatten(1).sum(1).float()
    for move in reversed(moves):
        if fx.op(move) is aten.reshape.default and width != count:
            return None
        x = graph.call(fx.op(move), x, *move.args[1:], **move.kwargs)
    wider = weight.new_zeros(len(weight), width, *weight.shape[2:])
    wider[:, channels.picked] = (weight * channels.scale.view(along)).float()
    return with_weights(graph, node, x, wider, bias)


def _take_in(graph: GraphEditor, step: Node, axis: int, channels: _FrameChannels) -> bool:
    """Whether the step treats each channel as a whole. If so, `channels` goes one step back."""
    if fx.op(step) not in (*_PICKS, *_ARITHMETIC) or step.args[0] is not step.all_input_nodes[0]:
        return False
    source = step.all_input_nodes[0]
    size = fx.shape(source)[axis] if len(fx.shape(source)) == len(fx.shape(step)) else 0
    known = {n: contents(graph, n) for n in step.all_input_nodes[1:]}
    if fx.is_dynamic(size) or not size or any(value is None for value in known.values()):
        return False
    shape = [size if dim == axis else 1 for dim in range(-len(fx.shape(source)), 0)]
    rest = torch.fx.map_arg(step.args[1:], known.__getitem__)
    if fx.op(step) in _PICKS:
        if _picked_axes(step) != [axis % len(shape)]:
            return False
        picked = fx.op(step)(torch.arange(size).view(shape), *rest, **step.kwargs)
        channels.picked = picked.flatten()[channels.picked]
        return True
    zeros = torch.zeros(shape, dtype=torch.float64)
    at_zero, at_one = (fx.op(step)(x, *rest, **step.kwargs) for x in (zeros, zeros + 1))
    if list(at_zero.shape) != shape or fx.dtype(source) != torch.float32:
        return False
    channels.offset += channels.scale * at_zero.flatten()[channels.picked]
    channels.scale *= (at_one - at_zero).flatten()[channels.picked]
    return True


def _picked_axes(pick: Node) -> list[int]:
    if named := match.call(pick, aten.index.Tensor):
        return [dim for dim, index in enumerate(named["indices"]) if index]
    named = fx.arguments(pick)
    return [dim % len(fx.shape(pick)) for dim in named.get("dims") or [named["dim"]]]


# Cases.


def _camera(m: Any, frame: torch.Tensor) -> torch.Tensor:
    x = frame[..., :3].flip(-1).permute(2, 0, 1)[None] / 255
    return m.conv((x - m.mean) / m.deviation)


@early_float.cases
@frame_folding.cases
def _frames() -> Iterator[Case]:
    frame = torch.randint(256, (8, 9, 4), dtype=torch.uint8)
    mean, deviation = (torch.rand(3, 1, 1) + 0.2 for _ in range(2))
    for padding in (0, 1):
        nodes = {"Div": 0, "StaticSlice": 0, "Add": padding}
        net = Net(_camera, conv=nn.Conv2d(3, 4, 3, 1, padding), mean=mean, deviation=deviation)
        yield Case(net, frame, nodes=nodes, traps=False)
