"""The work that XNNPACK does on 8-bit activations, by PyTorch's ops and by XNNPACK's nodes.

The quantizer reads the ops, to place 8-bit ranges. The serializer reads the nodes that those ops
become, to pick their 8-bit kernels.
"""

import operator
from dataclasses import dataclass

import torch

from xnnconfigs.analysis.axes import PERMUTES, RESHAPES
from xnnconfigs.analysis.layers import CONVOLUTIONS

aten = torch.ops.aten


@dataclass(frozen=True)
class Int8Kernels:
    ops: tuple[object, ...]
    nodes: tuple[str, ...]


WEIGHTED = Int8Kernels(
    CONVOLUTIONS, ("Conv2d", "DepthwiseConv2d", "ConvTranspose2d", "FullyConnected")
)
MOVES = Int8Kernels(
    (
        *(*RESHAPES, *PERMUTES, aten.clone.default, aten.slice.Tensor, aten.select.int),
        *(aten.cat.default, aten.stack.default, aten.pixel_shuffle.default, operator.getitem),
        *(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool2d_with_indices.default),
        *(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec),
    ),
    (
        *("StaticReshape", "StaticTranspose", "StaticSlice", "StaticConstantPad", "MaxPooling2d"),
        *(f"Concatenate{count}" for count in range(2, 6)),
    ),
)
"""Their result keeps its operands' scale and zero point."""
RESIZES = Int8Kernels((aten.upsample_bilinear2d.vec,), ("StaticResizeBilinear2D",))
"""Their result is rounded with its operand's scale and zero point."""
POOLS = Int8Kernels(
    (aten.mean.dim, aten.adaptive_avg_pool2d.default, aten.avg_pool2d.default),
    ("GlobalAvgPooling2d",),
)
BINARY = Int8Kernels(
    (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor), ("Add", "Subtract", "Multiply")
)
CLAMPS = Int8Kernels(
    (aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.clamp.default), ("Clamp",)
)
"""The kernel before one applies it at no cost."""
LOOKUPS = Int8Kernels(
    (*CLAMPS.ops, aten.hardswish.default, aten.hardsigmoid.default, aten.leaky_relu.default),
    (
        *(
            *BINARY.nodes,
            *CLAMPS.nodes,
            "Div",
            "Sigmoid",
            "Tanh",
            "Gelu",
            "ApproxGelu",
            "Hardswish",
        ),
        *("ELU", "LeakyReLU", "Negate", "Abs", "Square", "Exp", "Sin", "Cos", "Floor", "Ceiling"),
    ),
)
"""A chain of these on one tensor becomes a lookup table. So does any other elementwise op."""
