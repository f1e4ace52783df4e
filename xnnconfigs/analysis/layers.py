"""Linears and convolutions, in each of their forms."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import fx

aten = torch.ops.aten
LINEARS = (aten.linear.default, aten.addmm.default, aten.mm.default, aten.matmul.default)
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
CONVOLUTIONS = (
    *(op for p in (aten.conv1d, aten.conv2d, aten.conv3d) for op in (p.default, p.padding)),
    *_TRANSPOSED,
    aten.convolution.default,
)


@dataclass(frozen=True)
class Linear:
    """`x @ weight + bias`."""

    x: Node
    weight: Node
    bias: Node | None
    has_outputs_first: bool  # As nn.Linear stores its weight.


def linear_of(node: Node) -> Linear | None:
    if fx.op(node) not in LINEARS:
        return None
    named = fx.arguments(node)
    if fx.op(node) is aten.linear.default:
        found = Linear(named["input"], named["weight"], named["bias"], True)
    elif fx.op(node) is not aten.addmm.default:
        found = Linear(node.all_input_nodes[0], node.all_input_nodes[-1], None, False)
    elif named["alpha"] == named["beta"] == 1:
        found = Linear(named["mat1"], named["mat2"], named["self"], False)
    else:
        return None
    return found if len(fx.shape(found.weight)) == 2 else None


@dataclass(frozen=True)
class Convolution:
    """The arguments of `aten.convolution`, with one entry for each axis."""

    x: Node  # It may lack the batch axis.
    weight: Node
    bias: Node | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    extra_pad: list[int]  # What padding="same" adds at the ends alone, as F.pad takes it.

    @property
    def geometry(self) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        """The arguments that follow the bias."""
        sizes = self.stride, self.padding, self.dilation
        return *sizes, self.transposed, self.output_padding, self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and fx.shape(self.x)[-len(self.stride) - 1] == self.groups

    def by_output(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight with its output channels first. Doing it twice gives the weight back."""
        if not self.transposed:
            return weight
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """The weight, from a matrix with a row for each output channel."""
        shape = self.by_output(torch.empty(fx.shape(self.weight), device="meta")).shape
        return self.by_output(rows.reshape(shape))


def convolution_of(node: Node) -> Convolution | None:
    if fx.op(node) not in CONVOLUTIONS:
        return None
    named = fx.arguments(node)
    kernel = fx.shape(named["weight"])[2:]

    def each_axis(sizes: list[int] | int) -> list[int]:
        listed = [sizes] if isinstance(sizes, int) else sizes
        return [listed[axis % len(listed)] for axis in range(len(kernel))]

    padding, dilation = named["padding"], each_axis(named["dilation"])
    end_padding = [0] * len(kernel)
    if padding == "same":
        spans = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        padding, end_padding = [span // 2 for span in spans], [span % 2 for span in spans]
    return Convolution(
        x=named["input"],
        weight=named["weight"],
        bias=named["bias"],
        stride=each_axis(named["stride"]),
        padding=each_axis(0 if padding == "valid" else padding),
        dilation=dilation,
        transposed=named.get("transposed", fx.op(node) in _TRANSPOSED),
        output_padding=each_axis(named.get("output_padding", 0)),
        groups=named["groups"],
        extra_pad=[amount for extra in reversed(end_padding) for amount in (0, extra)],
    )


def is_layer(node: Node) -> bool:
    """Whether it is a matmul, a convolution or a lookup, whose weight may be quantized."""
    return fx.op(node) in (*LINEARS, *CONVOLUTIONS, aten.embedding.default)
