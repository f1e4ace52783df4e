"""Stores the filters that lie on an 8-bit grid in 8 bits."""

from dataclasses import replace

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import (
    PerChannelQuant,
    XNNDatatype,
)

from xnnconfigs.builder.graph import Declaration, Op, Quantization, Tensor
from xnnconfigs.core.dtypes import raw
from xnnconfigs.core.qparams import QParams

_IMAGE_AXES = 3
_LARGEST_BIAS = 2**30
_LARGEST_REQUANTIZATION = 255


def quantize_filters(ops: list[Op]) -> None:
    """For the nodes whose input is not quantized statically. They quantize it as they run."""
    for op in ops:
        if op.kind not in ("FullyConnected", "Conv2d", "ConvTranspose2d"):
            continue
        x, weight = op.inputs[:2]
        if x is None or weight is None or weight.steps is None:
            continue
        if _is_pointwise(op):  # A linear has a scale for each pixel, and faster kernels on Arm.
            op.kind, op.attributes = "FullyConnected", {}
        form = Quantization(is_dynamic=True, axes=1 if op.kind == "FullyConnected" else _IMAGE_AXES)
        rounded = Tensor(x.shape, torch.int8, quantization=form)
        rounded.producer = Op("Convert", [x], [rounded], {}, op.turn - 0.5, op.debug_handle)
        op.inputs[:2] = rounded, in_8_bits(weight, flat=op.kind == "FullyConnected")


def in_8_bits(weight: Tensor, flat: bool) -> Tensor:
    assert weight.data is not None and weight.steps is not None
    scales = weight.steps.flatten(1).amax(1, True).clamp(min=torch.finfo(torch.float32).tiny)
    values = (weight.data.flatten(1) / scales).round().to(torch.int8)
    return replace(
        weight,
        shape=tuple(values.shape) if flat else weight.shape,
        dtype=torch.int8,
        data=values,
        steps=None,
        quantization=Quantization(scales=scales),
    )


def static_parameters(op: Op, before: QParams, after: QParams) -> list[Tensor | None]:
    """The filter and bias for an 8-bit input and result. Empty if XNNPACK cannot take them."""
    weight, bias = op.inputs[1:3]
    if not weight or weight.data is None or weight.steps is None:
        return []
    axis = 3 if op.kind == "DepthwiseConv2d" else 0
    scales = weight.steps.movedim(axis, 0).flatten(1).amax(1).clamp(min=1e-20)
    offsets = bias.data.float() if bias and bias.data is not None else torch.zeros_like(scales)
    scales = scales.maximum(offsets.abs() / before.scale / _LARGEST_BIAS)
    if scales.max() * before.scale / after.scale > _LARGEST_REQUANTIZATION:
        return []
    values = (weight.data.movedim(axis, -1) / scales).movedim(-1, axis).round().to(torch.int8)
    sums = (offsets.double() / (scales * before.scale)).round().int()

    def stored(data: torch.Tensor, datatype: XNNDatatype, dim: int, by: torch.Tensor) -> Tensor:
        parameters = PerChannelQuant([], dim, num_scales=len(by))
        declaration = Declaration(datatype, parameters, raw(data), raw(by))
        result = Tensor(tuple(data.shape), data.dtype, declaration=declaration)
        result.external_file = weight.external_file
        return result

    return [
        stored(values, XNNDatatype.xnn_datatype_qcint8, axis, scales),
        stored(sums, XNNDatatype.xnn_datatype_qcint32, 0, scales * before.scale),
    ]


def _is_pointwise(op: Op) -> bool:
    given = op.attributes
    if op.kind != "Conv2d" or any(n for name, n in given.items() if name.startswith("padding")):
        return False
    return all(n == 1 for name, n in given.items() if name.startswith(("kernel", "subs", "groups")))
