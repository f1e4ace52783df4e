"""Filters that a lowering handles as floats, and that the file stores in 8 bits."""

import torch

from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.value import value_of


def int8_filter(b: Builder, values: Value, scales: Value) -> Value:
    """The constant `values * scales`. Its elements keep their scales when they are moved."""
    b.require(values.is_constant and scales.is_constant, "its weight is not a constant")
    source = values.tensor
    result = Tensor(
        values.shape,
        torch.float32,
        is_constant=True,
        shared=source.shared,
        external_file=source.external_file,
    )
    if source.data is not None and scales.tensor.data is not None:
        result.steps = scales.tensor.data.permute(scales.axes).expand(values.shape)
        result.data = source.data.permute(values.axes) * result.steps
    return value_of(b, result)
