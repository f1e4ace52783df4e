"""Keeps a delegate with 16-bit weights away from ExecuTorch's weight cache.

Where XNNPACK has no 16-bit kernel, as on a Cortex-A53, it widens such a weight at load. It then
calls a function that the cache leaves uninitialized. A delegate with no named constant does not
use the cache. Packed weights can lie in its own blob, but others cannot, since the blob is freed
after load. So each of those becomes the weight of a matmul with the number 1.

That cannot be done for weights in a .ptd, or beside stock's 8-bit constants. There the filters are
stored in float32.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from xnnconfigs.builder.graph import Op, Tensor
from xnnconfigs.builder.layout import Layout
from xnnconfigs.core.dtypes import FLOATS, HALVES
from xnnconfigs.core.sizes import LARGEST
from xnnconfigs.pipeline.serialize.loading import is_filter, is_packed, is_stored


def avoid_weight_cache(ops: list[Op], inputs: Iterable[Tensor], layout: Layout) -> bool:
    """True if the delegate's constants are now all packed, and must be stored in its blob."""
    stored = [
        (op, index, tensor)
        for op in ops
        for index, tensor in enumerate(op.inputs)
        if tensor and is_stored(tensor)
    ]
    if not any(is_filter(op, index) and tensor.dtype in HALVES for op, index, tensor in stored):
        return False
    loose = [(op, index, tensor) for op, index, tensor in stored if not is_packed(op, index)]
    source = next(iter(inputs), None)
    needs_names = any(tensor.external_file for _, _, tensor in stored) or any(
        tensor.declaration or tensor.dtype not in FLOATS for _, _, tensor in loose
    )
    if source is None or needs_names:
        _widen_filters(ops)
        return False
    layout.graph.restart_before(ops)
    made: dict[Tensor, Tensor] = {}
    for op, index, tensor in loose:
        if tensor not in made:
            made[tensor] = _computed(tensor, _one(source, layout), layout)
        op.inputs[index] = made[tensor]
    return True


def _widen_filters(ops: list[Op]) -> None:
    for op in ops:
        for index, tensor in enumerate(op.inputs):
            is_half = tensor and is_packed(op, index) and tensor.dtype in HALVES
            if tensor and is_half and tensor.data is not None:
                op.inputs[index] = replace(tensor, dtype=torch.float32, data=tensor.data.float())


def _one(source: Tensor, layout: Layout) -> Tensor:
    """[[1.0]], from any tensor cut to nothing and padded."""
    rank = max(len(source.shape), 1)
    if not source.shape:
        source = layout.reshaped(source, (1,))
    cut = {"num_dims": rank, "offsets": [LARGEST - 1] * rank, "sizes": [1] * rank}
    empty = layout.node("StaticSlice", [source], [0] * rank, None, **cut)
    empty.declaration = source.declaration
    if empty.dtype != torch.float32:
        empty = layout.node("Convert", [empty], empty.shape, torch.float32)
    pads = {"pre_paddings": [1] * rank, "post_paddings": [0] * rank, "padding_value": 1.0}
    return layout.reshaped(
        layout.node("StaticConstantPad", [empty], [1] * rank, None, **pads), (1, 1)
    )


def _computed(constant: Tensor, one: Tensor, layout: Layout) -> Tensor:
    assert constant.data is not None
    column = constant.data.reshape(-1, 1).float()
    if torch.equal(column.half().float(), column):
        column = column.half()
    weight = Tensor(tuple(column.shape), column.dtype, is_constant=True, data=column)
    row = layout.node("FullyConnected", [one, weight, None], (1, len(column)))
    result = layout.reshaped(row, constant.shape)
    if constant.dtype == torch.float32:
        return result
    return layout.node("Convert", [result], constant.shape, constant.dtype)
