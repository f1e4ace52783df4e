"""deform_conv2d."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.fx import Node

import xnnconfigs
from xnnconfigs import Case, GraphEditor, fx
from xnnconfigs_detection.bilinear import lines_around, sampled


def _patches(
    x: Tensor, offsets: Tensor, mask: Tensor | None, kernel: Sequence[int], geometry: Sequence[int]
) -> Tensor:
    """Returns [images, height, width, taps, channels]."""
    (batch, channels, height, width), sides = x.shape, offsets.shape[2:]
    taps = kernel[0] * kernel[1]
    groups = offsets.shape[1] // (2 * taps)
    # A border of zeros stands for all that lies outside.
    padded = F.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1).reshape(-1, channels // groups)
    shifts = offsets.unflatten(1, (groups, taps, 2)).permute(3, 0, 4, 5, 2, 1)
    numbers = torch.arange(taps)[:, None]
    tap_places = numbers // kernel[1], numbers % kernel[1]
    lines = []
    for axis, (size, step) in enumerate([(height, (width + 2) * groups), (width, groups)]):
        stride, padding, dilation = geometry[axis::2]
        windows = torch.arange(sides[axis]).view(-1, *[1] * (3 - axis)) * stride
        places = windows + (tap_places[axis] * dilation + 1 - padding) + shifts[axis]
        lines.append(lines_around(places.clamp(min=0).clamp_max(size + 1), size + 1, step))
    images = torch.arange(batch).view(-1, 1, 1, 1, 1) * ((height + 2) * (width + 2) * groups)
    samples = sampled(padded, images + torch.arange(groups), *lines)
    if mask is not None:
        samples = samples * mask.unflatten(1, (groups, taps)).permute(0, 3, 4, 2, 1).reshape(-1, 1)
    return samples.view(batch, *sides, taps, channels)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *settings: int
) -> Tensor:
    *geometry, groups, _, has_mask = settings
    patches = _patches(
        x.float(), offsets.float(), mask.float() if has_mask else None, weight.shape[2:], geometry
    )
    inputs, outputs, results = weight.shape[1], weight.shape[0] // groups, []
    for group in range(groups):
        rows = patches[..., group * inputs : (group + 1) * inputs].flatten(3).to(x.dtype)
        own = slice(group * outputs, (group + 1) * outputs)
        results.append(F.linear(rows, weight[own].permute(0, 2, 3, 1).flatten(1), bias[own]))
    return torch.cat(results, -1).permute(0, 3, 1, 2)


@xnnconfigs.rewrite(name="detection.deform_conv2d", phase="expose")
def deform_conv2d(graph: GraphEditor, node: Node) -> Node | None:
    """Computes torchvision's deform_conv2d as a linear on the patches that it samples."""
    if str(fx.op(node)) != "torchvision.deform_conv2d.default":
        return None
    return graph.trace(_deform_conv2d, *node.args)


@deform_conv2d.cases
def _cases() -> Iterator[Case]:
    from torchvision import ops

    plain = ops.DeformConv2d(4, 6, 3, padding=1)
    yield Case(
        plain,
        (randn(1, 4, 5, 6), randn(1, 18, 5, 6) * 3),
        may_stay=None,
        delegates=None,
        traps=False,
    )
    grouped = ops.DeformConv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), groups=2, bias=False)
    inputs = randn(2, 4, 6, 5), randn(2, 24, 3, 5), torch.rand(2, 12, 3, 5)
    yield Case(grouped, inputs, may_stay=None, delegates=None, traps=False)
