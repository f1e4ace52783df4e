"""Keeps the constants of a 16-bit model in 16 bits, though the delegate computes in float32."""

from dataclasses import replace

import torch

from xnnconfigs.builder.graph import Op, Tensor
from xnnconfigs.core.dtypes import SMALL_CONSTANT_BYTES
from xnnconfigs.core.errors import warn
from xnnconfigs.pipeline.serialize.loading import is_filter

_LARGE_BYTES = 2**20


def narrow_constants(ops: list[Op]) -> None:
    """A filter is widened once, at load. Any other constant is widened by a node."""
    narrowed: dict[tuple[Tensor, bool], Tensor] = {}
    for op in ops:
        for index, tensor in enumerate(op.inputs):
            if not tensor or not _is_worth_narrowing(tensor):
                continue
            packed = is_filter(op, index)
            if not packed and op.kind in ("BatchMatrixMultiply", "FullyConnected"):
                continue  # A constant operand is packed once, and a computed one on each call.
            if (tensor, packed) not in narrowed:
                narrowed[tensor, packed] = _as_filter(tensor) if packed else _widened(tensor, op)
            op.inputs[index] = narrowed[tensor, packed]


def _is_worth_narrowing(tensor: Tensor) -> bool:
    data = tensor.data
    if not tensor.widened_from or data is None or data.dtype != torch.float32:
        return False
    return data.numel() * data.element_size() > SMALL_CONSTANT_BYTES


def _as_filter(tensor: Tensor) -> Tensor:
    """XNNPACK widens only float16, which holds each bfloat16 from 8e-6 to 65,504 exactly."""
    assert tensor.data is not None
    half = tensor.data.half()
    errors, sizes = (half.float() - tensor.data).abs_(), tensor.data.abs()
    # An input or an output may have a scale of its own, so each is held to its own weights.
    channels = [(errors.flatten(1), sizes.flatten(1), 1)]
    channels += [(errors.flatten(0, -2), sizes.flatten(0, -2), 0)]
    if all((lost.amax(dim) <= kept.amax(dim) * 2**-12).all() for lost, kept, dim in channels):
        return replace(tensor, dtype=torch.float16, data=half)
    if tensor.data.numel() * 4 > _LARGE_BYTES:
        warn(f"A weight of shape {list(tensor.shape)} does not fit float16, so it stays float32.")
    return tensor


def _widened(tensor: Tensor, reader: Op) -> Tensor:
    assert tensor.data is not None and tensor.widened_from
    data = tensor.data.to(tensor.widened_from)
    if not torch.equal(data.float(), tensor.data):
        return tensor
    result = Tensor(tensor.shape, torch.float32)
    source = replace(tensor, dtype=data.dtype, data=data)
    result.producer = Op("Convert", [source], [result], {}, reader.turn - 0.5, reader.debug_handle)
    return result
