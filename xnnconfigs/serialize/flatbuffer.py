"""Numbers the tensors of a graph, stores its constants by content, and writes the blob."""

import hashlib
import math
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    CONSTANT_TENSOR_ALIGNMENT,
    serialize_xnnpack_binary,
)
from executorch.backends.xnnpack.utils import xnnpack_constants as xnn

from xnnconfigs.builder.graph import Declaration, Op, Tensor, ops_behind
from xnnconfigs.compat.names import NamedDataStore
from xnnconfigs.core.sizes import Ranges, Size, is_dynamic
from xnnconfigs.serialize.schema import DATATYPES, NO_ID, id_fields

_Type = schema.XNNDatatype


@dataclass(frozen=True)
class Externals:
    """The tensors that the runtime passes in and out, with their places among its arguments."""

    inputs: dict[Tensor, int]
    outputs: dict[Tensor, int]
    count: int


def write(externals: Externals, ranges: Ranges, store: NamedDataStore) -> bytes:
    writer = _Writer(externals, ranges, store)
    for op in ops_behind(externals.outputs):
        writer.add(op)
    return bytes(serialize_xnnpack_binary(writer.graph, bytearray()))


def _number(value: object) -> object:
    """flatc reads no Infinity or NaN literal."""
    if isinstance(value, float) and not math.isfinite(value):
        return {math.inf: "+inf", -math.inf: "-inf"}.get(value, "nan")
    return value


def _raw(data: torch.Tensor) -> bytes:
    return data.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def _declaration(tensor: Tensor) -> Declaration:
    """A tensor of the builder's, as an upstream visitor would declare it."""
    if tensor.declaration:
        return tensor.declaration
    form, data = tensor.quantization, tensor.data
    if form is None:
        parameters = schema.PerTensorQuant(1.0, 0) if tensor.dtype == torch.bool else None
        raw = None if data is None else _raw(data)
        return Declaration(DATATYPES[tensor.dtype], parameters, raw)
    if form.is_dynamic:
        return Declaration(_Type.xnn_datatype_qdint8, schema.PerTokenDynamicQuant(1))
    assert form.scales is not None and data is not None
    codes = _raw(NodeVisitor.convert_to_qc4w(data) if form.bits == 4 else data)
    count = form.scales.numel()
    if form.group_size:
        parameters = schema.PerChannelGroupQuant([], 0, form.group_size, num_scales=count)
        scales = _raw(form.scales.bfloat16())
        return Declaration(_Type.xnn_datatype_qbint4, parameters, codes, scales)
    datatype = _Type.xnn_datatype_qcint4 if form.bits == 4 else _Type.xnn_datatype_qcint8
    parameters = schema.PerChannelQuant([], 0, num_scales=count)
    return Declaration(datatype, parameters, codes, _raw(form.scales.float()))


class _Writer:
    def __init__(self, externals: Externals, ranges: Ranges, store: NamedDataStore) -> None:
        self._externals = externals
        self._ranges = ranges
        self._store = store
        self._ids: dict[Tensor, int] = {}
        empty = schema.ConstantDataOffset(0, 0)
        self.graph = schema.XNNGraph("0", [], [], externals.count, [], [], [empty])

    def add(self, op: Op) -> None:
        kind = getattr(schema, f"XNN{op.kind}")
        names, inputs = id_fields(kind), op.inputs
        if op.kind in ("Multiply", "Div"):
            inputs = [self._veiled(tensor, op) for tensor in inputs]
        fields = {"flags": 0, **{name: _number(value) for name, value in op.attributes.items()}}
        for name, tensor in zip_longest(names.inputs, inputs):
            fields[name] = self._id(tensor) if tensor else NO_ID
        for name, tensor in zip(names.outputs, op.outputs, strict=True):
            fields[name] = self._id(tensor)
        limits = schema.OutputMinMax(*map(_number, op.clamp)) if op.clamp else None
        self.graph.xnodes.append(schema.XNode(kind(**fields), op.debug_handle, limits))

    def _veiled(self, tensor: Tensor | None, user: Op) -> Tensor | None:
        """XNNPACK takes `x * 0` for the number 0, losing its shape and NaNs. Floor hides it."""
        if not tensor or tensor.data is None or tensor.data.numel() != 1 or tensor.data.item() != 0:
            return tensor
        half, zero = replace(tensor, data=tensor.data + 0.5), Tensor(tensor.shape, tensor.dtype)
        self.add(Op("Floor", [half], [zero], {}, 0, user.debug_handle))
        return zero

    def _id(self, tensor: Tensor) -> int:
        if tensor not in self._ids:
            self._ids[tensor] = len(self.graph.xvalues)
            self.graph.xvalues.append(self._value(tensor, self._ids[tensor]))
        return self._ids[tensor]

    def _value(self, tensor: Tensor, index: int) -> schema.XValue:
        declared, external, flags = _declaration(tensor), NO_ID, 0
        if tensor in self._externals.inputs:
            external, flags = self._externals.inputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_INPUT
            self.graph.input_ids.append(index)
        elif tensor in self._externals.outputs:
            external, flags = self._externals.outputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_OUTPUT
            self.graph.output_ids.append(index)
        constant = 0 if declared.data is None else self._stored(declared.data, tensor)
        parameters = declared.parameters
        if parameters and declared.scales is not None:
            parameters = replace(parameters, scale_buffer_idx=self._stored(declared.scales, tensor))
        dims = [self._least(size) for size in tensor.shape]
        value = schema.XNNTensorValue(
            declared.datatype, len(dims), dims, constant, external, flags, index
        )
        if parameters:
            return schema.XValue(schema.XNNQuantizedTensorValue(value, parameters))
        return schema.XValue(value)

    def _least(self, size: Size) -> int:
        """The workspace never shrinks below the declared sizes, so these are small."""
        return max(self._ranges.lower(size), 2) if is_dynamic(size) else int(size)

    def _stored(self, raw: bytes, owner: Tensor) -> int:
        """The index of these bytes among the graph's constants."""
        key = hashlib.sha256(raw + (owner.external_file or "").encode()).hexdigest()
        self._store.add_named_data(key, raw, CONSTANT_TENSOR_ALIGNMENT, owner.external_file)
        self.graph.constant_data.append(schema.ConstantDataOffset(xnn.UINT64_MAX, len(raw), key))
        return len(self.graph.constant_data) - 1
