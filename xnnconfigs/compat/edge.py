"""`to_edge`, in one trace of the graph where ExecuTorch's own takes nine.

Its passes each change one call and hand it on, so they can run as one class.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.pass_base import NodeMetadata, ProxyValue
from executorch.exir.passes import convert_constant_dim_order_pass as constant_order
from executorch.exir.passes.memory_format_ops_pass import MemoryFormatOpsPass
from executorch.exir.passes.prune_empty_tensors_pass import PruneEmptyTensorsPass
from executorch.exir.passes.remove_mixed_type_operators import RemoveMixedTypeOperators
from executorch.exir.passes.remove_noop_pass import RemoveToCopyPass
from executorch.exir.passes.replace_aten_with_edge_pass import OpReplacePass
from executorch.exir.passes.replace_broken_ops_with_function_ops_pass import (
    ReplaceBrokenOpsWithFunctionalOpsPass,
)
from executorch.exir.passes.scalar_to_tensor_pass import ScalarToTensorPass
from executorch.exir.passes.sym_to_tensor_pass import SymToTensorPass
from executorch.exir.program import _program as stock
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from xnnconfigs.compat.names import OpOverload, decomposition_table

aten = torch.ops.aten
_IN_PLACE = (PruneEmptyTensorsPass(), RemoveToCopyPass())
_RENAMED = {
    aten.reshape.default: aten.view.default,
    aten.item.default: aten._local_scalar_dense.default,
    aten.transpose.int: aten.permute.default,
    aten.arange.default: aten.arange.start_step,
    aten.pad.default: aten.constant_pad_nd.default,
}


class _Passes(
    ReplaceBrokenOpsWithFunctionalOpsPass,
    ScalarToTensorPass,
    SymToTensorPass,
    RemoveMixedTypeOperators,
    OpReplacePass,
    MemoryFormatOpsPass,
):
    def call_operator(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], meta: NodeMetadata
    ) -> ProxyValue:
        if op is aten.transpose.int:
            order, (x, first, second) = list(range(args[0].data.dim())), args
            order[first], order[second] = order[second], order[first]
            args = x, order
        elif op is aten.arange.default:
            args = 0, *args
        elif op is aten.pad.default:
            args = args[0], args[1], (args[3] or 0) if len(args) > 3 else 0
        return super().call_operator(_RENAMED.get(op, op), args, kwargs, meta)


def to_edge_quickly(
    programs: Mapping[str, ExportedProgram],
    constant_methods: dict[str, Any] | None,
    config: EdgeCompileConfig,
    generate_etrecord: bool,
) -> EdgeProgramManager:
    """For functional programs of our own, which it changes."""
    record = stock._create_empty_etrecord() if generate_etrecord else None
    if record:
        record.add_exported_program(copy.deepcopy(dict(programs)))
    edge = {name: _edge_program(program, config) for name, program in programs.items()}
    manager = EdgeProgramManager(edge, constant_methods, config)
    if record:
        record.add_edge_dialect_program(copy.deepcopy(manager))
        manager._etrecord = record
    return manager


def _edge_program(program: ExportedProgram, config: EdgeCompileConfig) -> ExportedProgram:
    table = decomposition_table()
    if _needs_other_passes(program) or any(_needs_a_trace(n, table) for n in program.graph.nodes):
        program = program.run_decompositions(table)
    if program.graph_signature.user_inputs:
        return _converted(program, config)
    # ExecuTorch lifts scalars before the first input, and misorders them if there is none.
    first_call = next(node for node in program.graph.nodes if node.op != "placeholder")
    with program.graph.inserting_before(first_call):
        spare = program.graph.placeholder("xnnconfigs_spare")
    with detect_fake_mode([n.meta.get("val") for n in program.graph.nodes]) or FakeTensorMode():
        spare.meta["val"] = torch.empty(1)
    argument = TensorArgument(spare.name)
    program.graph_signature.input_specs.append(InputSpec(InputKind.USER_INPUT, argument, None))
    program.graph_module.recompile()
    program = _converted(program, config)
    program.graph.erase_node(program.graph.find_nodes(op="placeholder")[-1])
    program.graph_signature.input_specs.pop()
    program.graph_module.recompile()
    return program


def _converted(program: ExportedProgram, config: EdgeCompileConfig) -> ExportedProgram:
    if _needs_other_passes(program):
        return stock._generate_edge_program(config, program)
    program = constant_order.convert_constant_dim_order_pass(
        stock.remove_unused_parameters_pass(program)
    )
    module = program.graph_module
    for step in (stock.RemoveNonCoreAtenOpGraphAssertsPass(), *_IN_PLACE, _Passes()):
        module = step(module).graph_module
    program = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=stock._get_updated_graph_signature(program.graph_signature, module),
        state_dict=program.state_dict,
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph,
        example_inputs=program.example_inputs,
        constants=program.constants,
        verifiers=[stock.EXIREdgeDialectVerifier(edge_compile_config=config, class_only=True)],
    )
    program = constant_order.convert_constant_dim_order_pass(
        stock.lift_constant_tensor_pass(program)
    )
    return stock._transform(program, *stock.base_post_op_replace_passes)


def _needs_other_passes(program: ExportedProgram) -> bool:
    """ExecuTorch has passes for these that `_Passes` leaves out."""
    return any(
        node.op == "get_attr"
        or node.target is aten.empty_like.default
        or getattr(node.target, "namespace", "") == "quantized_decomposed"
        for node in program.graph.nodes
    )


def _needs_a_trace(node: Node, table: Mapping[Any, Any]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    if op is aten.pad.default:
        return bool(node.kwargs) or node.args[2:3] not in ((), ("constant",))
    if op is aten.transpose.int:
        return not node.meta["val"].dim()
    if op is aten.item.default:
        return bool(node.all_input_nodes[0].meta["val"].dim())
    if op in _RENAMED or op is aten.sym_size.int:
        return False
    return op in table or op._can_decompose()
