"""Convolutions over one or two axes."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn, randn
from torch.export import Dim

from xnnconfigs import Builder, Case, Value, lowering


@lowering(torch.ops.aten.convolution.default, keeps_half=True)
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    """1-D and 2-D convolutions, grouped or transposed, with constant weights."""
    axes = weight.ndim - 2
    b.require(axes <= 2, "XNNPACK has no 3-D convolution")

    def pair(values: Sequence[int], neutral: int) -> list[int]:
        values = [b.fixed(value, "geometry") for value in values]
        return [neutral, values[0]] if axes == 1 else [values[0], values[-1]]

    if axes == 1:
        x, weight = b.unsqueeze(x, 2), b.unsqueeze(weight, 2)
    stride, padding, dilation = pair(stride, 1), pair(padding, 0), pair(dilation, 1)
    if transposed:
        extra = pair(output_padding, 0)
        result = b.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)
    else:
        result = b.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return b.squeeze(result, 2) if axes == 1 else result


# Cases.


@convolution.cases
def _convolution() -> Iterator[Case]:
    x = randn(2, 4, 9, 10)
    block = nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU(), nn.Conv2d(6, 12, 3, groups=6)
    )
    yield Case(block, x, nodes={"StaticTranspose": 2})
    yield Case(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), x)
    yield Case(nn.Conv2d(4, 5, 4, 4), x, nodes={"FullyConnected": 1})
    yield Case(nn.Conv2d(1, 3, 1), randn(2, 1, 4, 6).to(memory_format=torch.channels_last))
    yield Case(
        nn.Conv1d(2, 4, 3, dilation=2),
        randn(2, 2, 8),
        more=[randn(4, 2, 20), randn(1, 2, 6)],
        dynamic={0: Dim("batch", min=1, max=4), 2: Dim("length", min=6, max=20)},
    )
    wide = nn.Conv1d(3, 256, 3, 2, 1)
    yield Case(wide, randn(2, 3, 513), nodes={"FullyConnected": 1}, traps=False)
    yield Case(nn.Conv3d(1, 2, 2), randn(1, 1, 3, 3, 3), refused="3-D")
