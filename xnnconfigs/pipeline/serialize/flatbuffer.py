"""Numbers the tensors of a graph, stores its constants by content, and writes the blob."""

import hashlib
import math
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    CONSTANT_TENSOR_ALIGNMENT,
    serialize_xnnpack_binary,
)
from executorch.backends.xnnpack.utils import xnnpack_constants as xnn

from xnnconfigs.builder.graph import Op, Tensor, ops_behind
from xnnconfigs.claims.claim import StoredConstant
from xnnconfigs.compat.names import NamedDataStore
from xnnconfigs.compat.segments import spilled
from xnnconfigs.core.sizes import Ranges, Size, is_dynamic
from xnnconfigs.pipeline.serialize import loading
from xnnconfigs.pipeline.serialize.schema import NO_ID, declaration_of, id_fields
from xnnconfigs.runtime.pte import VERSION_GUARD


@dataclass(frozen=True)
class Externals:
    """The tensors that the runtime passes in and out, with their places among its arguments."""

    inputs: dict[Tensor, int]
    outputs: dict[Tensor, int]
    count: int


@dataclass(frozen=True)
class Blob:
    data: bytes
    stored: dict[str, StoredConstant]


def write(
    externals: Externals, ranges: Ranges, store: NamedDataStore, inlines_weights: bool
) -> Blob:
    """With `inlines_weights`, packed weights lie in the blob, and not in `store`."""
    writer = _Writer(externals, ranges, store, inlines_weights)
    for op in ops_behind(externals.outputs):
        writer.add(op)
    if writer.has_unpacked_constants:
        writer.add_version_guard()
    return Blob(bytes(serialize_xnnpack_binary(writer.graph, writer.inline_data)), writer.stored)


def _number(value: object) -> object:
    """flatc reads no Infinity or NaN literal."""
    if isinstance(value, float) and not math.isfinite(value):
        return {math.inf: "+inf", -math.inf: "-inf"}.get(value, "nan")
    return value


class _Writer:
    def __init__(
        self, externals: Externals, ranges: Ranges, store: NamedDataStore, inlines_weights: bool
    ) -> None:
        self._externals = externals
        self._ranges = ranges
        self._store = store
        self._inlines_weights = inlines_weights
        self._ids: dict[tuple[Tensor, bool, bytes], int] = {}
        self._inlined: dict[bytes, int] = {}
        self._reader = 0
        self.has_unpacked_constants = False
        self.stored: dict[str, StoredConstant] = {}
        self.inline_data = bytearray()
        empty = schema.ConstantDataOffset(0, 0)
        self.graph = schema.XNNGraph("0", [], [], externals.count, [], [], [empty])

    def add(self, op: Op) -> None:
        self._reader = op.debug_handle
        kind = getattr(schema, f"XNN{op.kind}")
        names, inputs = id_fields(kind), op.inputs
        if op.kind in ("Multiply", "Div"):
            inputs = [self._veiled(tensor, op) for tensor in inputs]
        fields = {"flags": 0, **{name: _number(value) for name, value in op.attributes.items()}}
        for position, (name, tensor) in enumerate(zip_longest(names.inputs, inputs)):
            if tensor is None:
                fields[name] = NO_ID
            else:
                packed = loading.is_packed(op, position)
                fields[name] = self._id(tensor, packed, loading.seal(op, position, tensor))
        for name, tensor in zip(names.outputs, op.outputs, strict=True):
            fields[name] = self._id(tensor)
        limits = schema.OutputMinMax(*map(_number, op.clamp)) if op.clamp else None
        # The runtime's errors give this number. ExecuTorch's own differs from flow to flow.
        self.graph.xnodes.append(schema.XNode(kind(**fields), len(self.graph.xnodes), limits))

    def add_version_guard(self) -> None:
        """Runtimes before 1.6 free unpacked constants too early, and give wrong numbers.

        They do not know this kind of node, so they refuse the file. Nothing reads its result, so
        later ones drop it at load.
        """
        source = Tensor((1,), torch.float32, is_constant=True, data=torch.zeros(1))
        self.add(Op(VERSION_GUARD, [source], [Tensor((1,), torch.float32)], {}, 0, self._reader))

    def _veiled(self, tensor: Tensor | None, user: Op) -> Tensor | None:
        """XNNPACK takes `x * 0` for the number 0, losing its shape and NaNs. Rounding hides it."""
        if not tensor or tensor.data is None or tensor.data.numel() != 1 or tensor.data.item() != 0:
            return tensor
        is_negative = bool(tensor.data.signbit())
        half = replace(tensor, data=tensor.data + (-0.5 if is_negative else 0.5))
        zero = Tensor(tensor.shape, tensor.dtype)
        self.add(
            Op("Ceiling" if is_negative else "Floor", [half], [zero], {}, 0, user.debug_handle)
        )
        return zero

    def _id(self, tensor: Tensor, packed: bool = False, seal: bytes = b"") -> int:
        """The runtime frees a packed constant's id after load, so other readers get another id."""
        key = tensor, packed, seal
        if key not in self._ids:
            self._ids[key] = len(self.graph.xvalues)
            self.graph.xvalues.append(self._value(tensor, self._ids[key], packed, seal))
        return self._ids[key]

    def _value(self, tensor: Tensor, index: int, packed: bool, seal: bytes) -> schema.XValue:
        declared, external, flags = declaration_of(tensor), NO_ID, 0
        if tensor in self._externals.inputs:
            external, flags = self._externals.inputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_INPUT
            self.graph.input_ids.append(index)
        elif tensor in self._externals.outputs:
            external, flags = self._externals.outputs[tensor], xnn.XNN_VALUE_FLAG_EXTERNAL_OUTPUT
            self.graph.output_ids.append(index)
        constant = 0
        if declared.data is not None:
            constant = self._stored(declared.data + seal, tensor, packed)
        parameters = declared.parameters
        if parameters and declared.scales is not None:
            parameters = replace(
                parameters, scale_buffer_idx=self._stored(declared.scales, tensor, packed)
            )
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

    def _stored(self, raw: bytes, owner: Tensor, packed: bool) -> int:
        """The index of these bytes among the graph's constants."""
        key = hashlib.sha256(raw)
        key.update((owner.external_file or "").encode())
        if not owner.external_file:
            self.stored.setdefault(key.hexdigest(), StoredConstant(self._reader, len(raw)))
        if packed and self._inlines_weights:
            if key.digest() not in self._inlined:
                self._inlined[key.digest()] = len(self.inline_data)
                self.inline_data += raw + bytes(-len(raw) % CONSTANT_TENSOR_ALIGNMENT)
            entry = schema.ConstantDataOffset(self._inlined[key.digest()], len(raw), None)
        else:
            name = key.hexdigest()
            self.has_unpacked_constants |= not packed
            data = raw if owner.external_file else spilled(raw)
            self._store.add_named_data(name, data, CONSTANT_TENSOR_ALIGNMENT, owner.external_file)
            entry = schema.ConstantDataOffset(xnn.UINT64_MAX, len(raw), name)
        self.graph.constant_data.append(entry)
        return len(self.graph.constant_data) - 1
