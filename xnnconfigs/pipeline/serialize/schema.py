"""Facts about the flatbuffer's schema."""

from dataclasses import dataclass, fields
from functools import cache

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNDatatype
from executorch.backends.xnnpack.utils.xnnpack_constants import XNN_INVALID_VALUE_ID

from xnnconfigs.builder.graph import Declaration, Tensor
from xnnconfigs.core.dtypes import raw

NO_ID = XNN_INVALID_VALUE_ID
DATATYPES = {
    torch.float32: XNNDatatype.xnn_datatype_fp32,
    torch.float16: XNNDatatype.xnn_datatype_fp16,
    torch.bfloat16: XNNDatatype.xnn_datatype_bf16,
    torch.int32: XNNDatatype.xnn_datatype_int32,
    # With a scale of 1, these convert to the numbers that they hold.
    torch.bool: XNNDatatype.xnn_datatype_quint8,
    torch.uint8: XNNDatatype.xnn_datatype_quint8,
    torch.int8: XNNDatatype.xnn_datatype_qint8,
}


@dataclass(frozen=True)
class IdFields:
    """The fields of a node class that name values."""

    inputs: list[str]
    outputs: list[str]


@cache
def id_fields(kind: type) -> IdFields:
    names = [field.name for field in fields(kind) if field.name.endswith("_id")]
    return IdFields([n for n in names if "output" not in n], [n for n in names if "output" in n])


def declaration_of(tensor: Tensor) -> Declaration:
    """A tensor of the builder's, as an upstream visitor would declare it."""
    if tensor.declaration:
        return tensor.declaration
    form, data = tensor.quantization, tensor.data
    if form is None:
        parameters = schema.PerTensorQuant(1.0, 0) if tensor.dtype.itemsize == 1 else None
        return Declaration(DATATYPES[tensor.dtype], parameters, None if data is None else raw(data))
    if form.is_dynamic:
        return Declaration(XNNDatatype.xnn_datatype_qdint8, schema.PerTokenDynamicQuant(form.axes))
    assert form.scales is not None and data is not None
    needs_packing = form.bits == 4 and data.dtype == torch.int8
    values = raw(NodeVisitor.convert_to_qc4w(data) if needs_packing else data)
    count = form.scales.numel()
    if form.group_size:
        parameters = schema.PerChannelGroupQuant([], 0, form.group_size, num_scales=count)
        scales = raw(form.scales.bfloat16())
        return Declaration(XNNDatatype.xnn_datatype_qbint4, parameters, values, scales)
    datatype = (
        XNNDatatype.xnn_datatype_qcint4 if form.bits == 4 else XNNDatatype.xnn_datatype_qcint8
    )
    parameters = schema.PerChannelQuant([], 0, num_scales=count)
    return Declaration(datatype, parameters, values, raw(form.scales.float()))
