"""Serializes upstream-claimed nodes with stock's passes and visitors, and splices the result in."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors, get_tensor_value
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
from executorch.backends.xnnpack.utils.quant_utils import IS_IMPLICIT_Q_DQ_TAG, is_dequant
from executorch.backends.xnnpack.xnnpack_preprocess import generate_node_to_external_map
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export import graph_signature as specs
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs._private import XNNPACKPassManager, enable_python_dispatcher
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.partition.lowerings import relabel
from xnnconfigs.partition.operands import Operands
from xnnconfigs.partition.standins import StandIns
from xnnconfigs.serialize.flatbuffer import DATATYPES, NO_ID, Declaration, id_fields
from xnnconfigs.sizes import is_dynamic

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items() if dtype.is_floating_point}


class Island:
    def __init__(
        self, nodes: list[Node], constants: Mapping[Node, torch.Tensor], visitor: Any, store: Any
    ) -> None:
        members = set(nodes)
        sources = dict.fromkeys(n for node in nodes for n in node.all_input_nodes)
        self._inputs = [n for n in sources if n not in members and n not in constants]
        self._outputs = [node for node in nodes if not members.issuperset(node.users)]
        self._batched: set[int] = set()
        weights = {n: constants[n].contiguous() for n in sources if n in constants}
        program = self._program(nodes, weights)
        results = program.graph.output_node().args[0]
        self._channels_last = [not n.meta["val"].is_contiguous() for n in results]
        self._graph = self._visit(XNNPACKPassManager(program).transform(), visitor, store)

    def splice(self, builder: Builder, operands: Operands) -> dict[Node, Value]:
        """Adds the nodes to the builder. Transposes stay pending, to cancel with the builder's."""
        declared = [get_tensor_value(value) for value in self._graph.xvalues]
        values: dict[int, Value] = {}
        for index in self._graph.input_ids:
            value = operands.value(builder, self._inputs[declared[index].external_id])
            values[index] = value if value.ndim else builder.reshape(value, (1,))
            if value.dtype == torch.int8 and not value._tensor.declaration:
                value._tensor.declaration = self._tensor(index).declaration

        def operand(index: int) -> Value:
            return values.get(index) or values.setdefault(
                index, builder._value(self._tensor(index))
            )

        for xnode in self._graph.xnodes:
            self._copy(builder, xnode, operand, values)
        results = {}
        for index in self._graph.output_ids:
            place = declared[index].external_id - len(self._inputs)
            node, value = self._outputs[place], values[index]
            value = builder.permute(value, (0, 3, 1, 2)) if self._channels_last[place] else value
            if fx.shape(node):
                relabel(value, fx.shape(node))
            results[node] = value if fx.shape(node) else builder.reshape(value, ())
        return results

    def _copy(self, builder: Builder, xnode: Any, operand: Any, values: dict[int, Value]) -> None:
        node = xnode.xnode_union
        kind = type(node).__name__.removeprefix("XNN")
        reads, writes = ([getattr(node, f) for f in names] for names in id_fields(node.__class__))
        sources: list[Any] = [operand(index) if index != NO_ID else None for index in reads]
        if kind == "StaticTranspose":
            values[writes[0]] = builder.permute(sources[0], node.perm)
            return
        made = [self._tensor(index) for index in writes]
        order = None
        if kind == "Convert" and not (made[0].declaration and made[0].declaration.is_dynamic):
            order, inputs = sources[0]._order, [sources[0]._tensor]
            made[0].shape = inputs[0].shape
        else:  # Declared sizes are only bounds, so no transpose may become a reshape.
            inputs = [v and builder._transposed(v._tensor, list(v._axes)) for v in sources]
        limits = xnode.output_min_max
        clamp = (float(limits.output_min), float(limits.output_max)) if limits else None
        attributes = {f.name: getattr(node, f.name) for f in fields(node) if "_id" not in f.name}
        builder._graph.debug_handle = xnode.debug_handle
        builder._graph.connect(kind, inputs, made, attributes, clamp)
        if writes[0] in self._batched:  # With no images, a convolution reports wrong sizes.
            result, shape = replace(made[0]), [0, *made[0].shape[1:]]
            builder._graph.connect(
                "StaticReshape", made, [result], {"num_dims": 4, "new_shape": shape}
            )
            made = [result]
        values |= {index: builder._value(t, order) for index, t in zip(writes, made, strict=True)}

    def _tensor(self, index: int) -> Tensor:
        value = self._graph.xvalues[index]
        plain = get_tensor_value(value)
        tensor = Tensor(tuple(plain.dims), _DTYPES.get(plain.datatype, torch.int8))
        if plain.constant_buffer_idx or plain.datatype not in _DTYPES:
            tensor.declaration = Declaration(value, self._graph.constant_data)
        return tensor

    def _program(self, nodes: list[Node], weights: dict[Node, torch.Tensor]) -> ExportedProgram:
        graph, stand_ins, copies = Graph(), StandIns(), {}
        for node in (*weights, *self._inputs):
            copies[node] = graph.placeholder(node.name)
            fake = stand_ins.tensor(node.meta["val"], fx.ranges(node))
            copies[node].meta = {"val": fake, "custom": node.meta.get("custom", {})}
        for node in nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            args, kwargs = map_arg((copy.args, copy.kwargs), lambda n: n.meta["val"])
            with stand_ins.mode, enable_python_dispatcher():
                copy.meta["val"] = copy.target(*args, **kwargs)  # type: ignore[operator]
        results = [copies[node] for node in self._outputs]
        for place, result in enumerate(results):
            if is_dequant(result) and result.meta.get(IS_IMPLICIT_Q_DQ_TAG):
                results[place] = graph.node_copy(result)  # An op took the original into itself.
                results[place].meta.pop(IS_IMPLICIT_Q_DQ_TAG)
        graph.output(tuple(results))

        def spec(node: Node) -> specs.InputSpec:
            name = copies[node].name
            if node in weights:
                return specs.InputSpec(
                    specs.InputKind.BUFFER, specs.TensorArgument(name), name, True
                )
            return specs.InputSpec(specs.InputKind.USER_INPUT, specs.TensorArgument(name), None)

        kind = specs.OutputKind.USER_OUTPUT
        signature = ExportGraphSignature(
            [spec(node) for node in (*weights, *self._inputs)],
            [specs.OutputSpec(kind, specs.TensorArgument(n.name), None) for n in results],
        )
        verifier = EXIREdgeDialectVerifier(get_xnnpack_edge_compile_config(), class_only=True)
        return ExportedProgram(
            root=GraphModule(torch.nn.Module(), graph),
            graph=graph,
            graph_signature=signature,
            state_dict={copies[node].name: data for node, data in weights.items()},
            range_constraints={},
            module_call_graph=[],
            verifiers=[verifier],
        )

    def _visit(self, program: ExportedProgram, own: Any, store: Any) -> Any:
        externals = generate_node_to_external_map(program, program.graph_module)
        visitors = get_node_visitors(program, externals, store)
        if own:
            visitors[own.target] = own(program, externals, store)
        graph = schema.XNNGraph(
            "0", [], [], len(externals), [], [], [schema.ConstantDataOffset(0, 0)]
        )
        ids: dict[Node, int] = {}
        for node in (n for n in program.graph.nodes if n.op == "call_function"):
            visitors[node.target.__name__].define_node(
                node, graph, ids, node.meta.get("debug_handle", 0)
            )
            if fx.base_name(node) == "convolution":
                batch, *others = map(is_dynamic, fx.shape(node))
                self._batched |= {ids[node]} if batch and not any(others) else set()
        return graph
