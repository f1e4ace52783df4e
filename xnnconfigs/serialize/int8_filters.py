"""Stores the filters on an 8-bit grid in 8 bits, and quantizes their inputs as they run."""

from dataclasses import replace

import torch

from xnnconfigs.builder.graph import Op, Quantization, Tensor

_IMAGE_AXES = 3


def quantize_filters(ops: list[Op]) -> None:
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


def _is_pointwise(op: Op) -> bool:
    given = op.attributes
    if op.kind != "Conv2d" or any(n for name, n in given.items() if name.startswith("padding")):
        return False
    return all(n == 1 for name, n in given.items() if name.startswith(("kernel", "subs", "groups")))
