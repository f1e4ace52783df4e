"""Numbers the tensors of a graph, stores its constants by content, and writes the blob."""

import hashlib
import math
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, get_tensor_value
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    CONSTANT_TENSOR_ALIGNMENT,
    serialize_xnnpack_binary,
)
from executorch.backends.xnnpack.utils import xnnpack_constants as xnn

from xnnconfigs.builder.graph import Op, Tensor, ops_behind
from xnnconfigs.sizes import Ranges, Size, is_dynamic

NO_ID = xnn.XNN_INVALID_VALUE_ID
_Type = schema.XNNDatatype
DATATYPES = {
    torch.float32: _Type.xnn_datatype_fp32,
    torch.float16: _Type.xnn_datatype_fp16,
    torch.bfloat16: _Type.xnn_datatype_bf16,
    torch.bool: _Type.xnn_datatype_quint8,  # With scale 1, it converts to 0.0 and 1.0.
}


@dataclass(frozen=True)
class Declaration:
    """A value as an upstream visitor wrote it, with the table that its indices refer to."""

    value: Any
    constant_data: list[Any]

    @property
    def is_dynamic(self) -> bool:
        return get_tensor_value(self.value).datatype == _Type.xnn_datatype_qdint8


@cache
def id_fields(kind: type) -> tuple[list[str], list[str]]:
    """The names of a node class's input ids and output ids."""
    names = [field.name for field in fields(kind) if field.name.endswith("_id")]
    return [n for n in names if "output" not in n], [n for n in names if "output" in n]


def write(
    inputs: dict[Tensor, int],
    outputs: dict[Tensor, int],
    arguments: int,
    ranges: Ranges,
    store: Any,
) -> bytes:
    writer = _Writer(inputs, outputs, arguments, ranges, store)
    for op in ops_behind(outputs):
        writer.add(op)
    return bytes(serialize_xnnpack_binary(writer.graph, bytearray()))


def _number(value: Any) -> Any:
    """flatc reads no Infinity or NaN literal."""
    if isinstance(value, float) and not math.isfinite(value):
        return {math.inf: "+inf", -math.inf: "-inf"}.get(value, "nan")
    return value


class _Writer:
    def __init__(
        self,
        inputs: dict[Tensor, int],
        outputs: dict[Tensor, int],
        arguments: int,
        ranges: Ranges,
        store: Any,
    ) -> None:
        self._inputs, self._outputs, self._ranges, self._store = inputs, outputs, ranges, store
        self._ids: dict[Tensor, int] = {}
        empty = schema.ConstantDataOffset(0, 0)
        self.graph = schema.XNNGraph("0", [], [], arguments + len(outputs), [], [], [empty])

    def add(self, op: Op) -> None:
        kind = getattr(schema, f"XNN{op.kind}")
        reads, writes = id_fields(kind)
        inputs = [self._veiled(t, op) if op.kind in ("Multiply", "Div") else t for t in op.inputs]
        ids = [*zip_longest(reads, inputs), *zip(writes, op.outputs, strict=True)]
        attributes = {"flags": 0, **{name: _number(v) for name, v in op.attributes.items()}}
        node = kind(**attributes, **{name: self._id(t) if t else NO_ID for name, t in ids})
        limits = schema.OutputMinMax(*map(_number, op.clamp)) if op.clamp else None
        self.graph.xnodes.append(schema.XNode(node, op.debug_handle, limits))

    def _veiled(self, tensor: Tensor | None, user: Op) -> Tensor | None:
        """XNNPACK takes `x * 0` for the number 0, losing its shape and NaNs. Floor hides it."""
        if not tensor or tensor.data is None or tensor.data.numel() != 1 or tensor.data.item() != 0:
            return tensor
        zero = Tensor(tensor.shape, tensor.dtype)
        self.add(
            Op("Floor", [replace(tensor, data=tensor.data + 0.5)], [zero], {}, 0, user.debug_handle)
        )
        return zero

    def _id(self, tensor: Tensor) -> int:
        if tensor not in self._ids:
            self._ids[tensor] = len(self.graph.xvalues)
            self.graph.xvalues.append(self._declared(tensor, self._ids[tensor]))
        return self._ids[tensor]

    def _declared(self, tensor: Tensor, index: int) -> Any:
        datatype, constant, quantization = self._contents(tensor)
        external, flags = NO_ID, 0
        if tensor in self._inputs:
            external, flags = self._inputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_INPUT
            self.graph.input_ids.append(index)
        elif tensor in self._outputs:
            external, flags = self._outputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_OUTPUT
            self.graph.output_ids.append(index)
        dims = [self._least(size) for size in tensor.shape]
        value = schema.XNNTensorValue(datatype, len(dims), dims, constant, external, flags, index)
        return schema.XValue(
            schema.XNNQuantizedTensorValue(value, quantization) if quantization else value
        )

    def _least(self, size: Size) -> int:
        """The workspace never shrinks below the declared sizes, so these are small."""
        return max(self._ranges.lower(size), 2) if is_dynamic(size) else int(size)

    def _contents(self, tensor: Tensor) -> tuple[Any, int, Any]:
        """The datatype, the index of the constant data, and the quantization."""
        if tensor.declaration:
            return self._redeclared(tensor.declaration)
        if tensor.row_quantized:
            return _Type.xnn_datatype_qdint8, 0, schema.PerTokenDynamicQuant(1)
        if tensor.weight_scales:
            return self._quantized_weight(tensor)
        constant = 0 if tensor.data is None else self._stored(tensor.data, tensor)
        quantization = schema.PerTensorQuant(1.0, 0) if tensor.dtype == torch.bool else None
        return DATATYPES[tensor.dtype], constant, quantization

    def _quantized_weight(self, tensor: Tensor) -> tuple[Any, int, Any]:
        form, data = tensor.weight_scales, tensor.data
        assert form and form.scales is not None and data is not None
        constant = self._stored(
            NodeVisitor.convert_to_qc4w(data) if form.bits == 4 else data, tensor
        )
        scales = form.scales.to(torch.bfloat16 if form.group_size else torch.float32)
        where = {"scale_buffer_idx": self._stored(scales, tensor), "num_scales": scales.numel()}
        if form.group_size:
            groups = schema.PerChannelGroupQuant([], 0, form.group_size, **where)
            return _Type.xnn_datatype_qbint4, constant, groups
        datatype = _Type.xnn_datatype_qcint4 if form.bits == 4 else _Type.xnn_datatype_qcint8
        return datatype, constant, schema.PerChannelQuant([], 0, **where)

    def _redeclared(self, declaration: Declaration) -> tuple[Any, int, Any]:
        def moved(index: int) -> int:
            return self._listed(declaration.constant_data[index]) if index > 0 else 0

        plain = get_tensor_value(declaration.value)
        quantization: Any = getattr(declaration.value.xvalue_union, "quant_params", None)
        if getattr(quantization, "scale_buffer_idx", 0) > 0:
            quantization = replace(
                quantization, scale_buffer_idx=moved(quantization.scale_buffer_idx)
            )
        return plain.datatype, moved(plain.constant_buffer_idx), quantization

    def _stored(self, data: torch.Tensor, owner: Tensor) -> int:
        raw = data.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        key = hashlib.sha256(raw + (owner.external_file or "").encode()).hexdigest()
        self._store.add_named_data(key, raw, CONSTANT_TENSOR_ALIGNMENT, owner.external_file)
        return self._listed(schema.ConstantDataOffset(xnn.UINT64_MAX, len(raw), key))

    def _listed(self, entry: Any) -> int:
        self.graph.constant_data.append(entry)
        return len(self.graph.constant_data) - 1
