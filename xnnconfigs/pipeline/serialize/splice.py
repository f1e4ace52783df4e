"""Adds an upstream subgraph to the builder. Its transposes stay pending, so they can cancel."""

from dataclasses import fields, replace

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_tensor_value
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Declaration, Tensor
from xnnconfigs.builder.layout import Layout
from xnnconfigs.builder.value import value_of
from xnnconfigs.claims.operands import Operands
from xnnconfigs.claims.upstream.subgraph import Subgraph
from xnnconfigs.pipeline.serialize.schema import DATATYPES, NO_ID, id_fields

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items() if dtype.is_floating_point}


class Splice:
    def __init__(self, subgraph: Subgraph, builder: Builder, layout: Layout) -> None:
        self._subgraph = subgraph
        self._builder = builder
        self._layout = layout
        self._values: dict[int, Value] = {}

    def results(self, operands: Operands) -> dict[Node, Value]:
        """The value of each node that is read outside the subgraph."""
        subgraph, builder = self._subgraph, self._builder
        for index in subgraph.graph.input_ids:
            source = subgraph.inputs[self._external_id(index)]
            value = operands.value(builder, source)
            if fx.dtype(source) == torch.bfloat16:  # Lowerings hand it on in float32.
                value = builder.cast(value, torch.bfloat16)
            self._values[index] = value if value.ndim else builder.reshape(value, (1,))
            if value.dtype == torch.int8 and not value.tensor.declaration:
                value.tensor.declaration = self._tensor(index).declaration
        for xnode in subgraph.graph.xnodes:
            self._copy(xnode)
        results = {}
        for index in subgraph.graph.output_ids:
            position = self._external_id(index) - len(subgraph.inputs)
            node, value = subgraph.outputs[position], self._values[index]
            if subgraph.channels_last[position]:
                value = builder.permute(value, (0, 3, 1, 2))
            if fx.shape(node):
                value.relabel(fx.shape(node))
            else:
                value = builder.reshape(value, ())
            results[node] = value
        return results

    def _copy(self, xnode: schema.XNode) -> None:
        node, graph = xnode.xnode_union, self._layout.graph
        kind = type(node).__name__.removeprefix("XNN")
        names = id_fields(node.__class__)
        sources = [self._operand(getattr(node, name)) for name in names.inputs]
        written = [getattr(node, name) for name in names.outputs]
        first = sources[0]
        assert first
        if kind == "StaticTranspose":
            self._values[written[0]] = self._builder.permute(first, node.perm)
            return
        made = [self._tensor(index) for index in written]
        inputs: list[Tensor | None]
        order = None
        if kind == "Convert" and not made[0].is_dynamically_quantized:
            order, inputs = first.order, [first.tensor]
            made[0].shape = first.tensor.shape
        else:  # Declared sizes are only bounds, so no transpose may become a reshape.
            inputs = [self._layout.transposed(v.tensor, v.axes) if v else None for v in sources]
        clamp = None
        if limits := xnode.output_min_max:
            clamp = float(limits.output_min), float(limits.output_max)
        attributes = {f.name: getattr(node, f.name) for f in fields(node) if "_id" not in f.name}
        graph.debug_handle = xnode.debug_handle
        graph.connect(kind, inputs, made, attributes, clamp)
        if (
            written[0] in self._subgraph.batched
        ):  # With no images, a convolution reports wrong sizes.
            result, shape = replace(made[0]), [0, *made[0].shape[1:]]
            graph.connect("StaticReshape", made, [result], {"num_dims": 4, "new_shape": shape})
            made = [result]
        for index, tensor in zip(written, made, strict=True):
            self._values[index] = value_of(self._builder, tensor, order)

    def _operand(self, index: int) -> Value | None:
        if index != NO_ID and index not in self._values:
            self._values[index] = value_of(self._builder, self._tensor(index))
        return self._values.get(index)

    def _external_id(self, index: int) -> int:
        return get_tensor_value(self._subgraph.graph.xvalues[index]).external_id

    def _tensor(self, index: int) -> Tensor:
        value = self._subgraph.graph.xvalues[index]
        plain = get_tensor_value(value)
        tensor = Tensor(tuple(plain.dims), _DTYPES.get(plain.datatype, torch.int8))
        if not plain.constant_buffer_idx and plain.datatype in _DTYPES:
            return tensor
        parameters = getattr(value.xvalue_union, "quant_params", None)
        data, tensor.external_file = self._stored(plain.constant_buffer_idx)
        scales, _ = self._stored(getattr(parameters, "scale_buffer_idx", 0))
        tensor.declaration = Declaration(plain.datatype, parameters, data, scales)
        return tensor

    def _stored(self, index: int) -> tuple[bytes | None, str | None]:
        """A constant's bytes, and the .ptd file that they are to go to."""
        if index <= 0:
            return None, None
        key, store = self._subgraph.graph.constant_data[index].named_key, self._subgraph.store
        file = next((name for name, keys in store.external_data.items() if key in keys), None)
        return bytes(store.buffers[store.key_to_buffer_idx[key]]), file
