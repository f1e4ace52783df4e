"""Runs upstream-claimed nodes through stock's passes and visitors, as a program of their own."""

from collections.abc import Hashable, Mapping

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
from executorch.backends.xnnpack.utils.quant_utils import (
    IS_IMPLICIT_Q_DQ_TAG,
    is_dequant,
    is_quant,
)
from executorch.backends.xnnpack.xnnpack_preprocess import generate_node_to_external_map
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_aggregate, map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import is_fake
from xnnconfigs.claims.claim import Claim
from xnnconfigs.claims.upstream.standins import StandIns
from xnnconfigs.compat.names import (
    NamedDataStore,
    XNNPACKPassManager,
    enable_python_dispatcher,
    is_edge_op,
)
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import is_dynamic, size_of


class Subgraph:
    """The XNNPACK graph that stock makes of some nodes."""

    def __init__(
        self,
        nodes: list[Node],
        constants: Mapping[Node, torch.Tensor],
        visitor: type | None,
        fused: frozenset[Node] = frozenset(),
    ) -> None:
        """`fused` holds quantize and dequantize nodes that an op takes in, if not yet tagged."""
        members = set(nodes)
        sources = dict.fromkeys(n for node in nodes for n in node.all_input_nodes)
        self.inputs = [n for n in sources if n not in members and n not in constants]
        self.outputs = [node for node in nodes if not members.issuperset(node.users)]
        self.store = NamedDataStore()
        self.batched: set[int] = set()  # The ids of convolutions with only the batch dynamic.
        weights = {n: constants[n].contiguous() for n in sources if n in constants}
        program = self._program(nodes, weights, fused)
        self.channels_last = [not n.meta["val"].is_contiguous() for n in fx.results(program.graph)]
        self.graph = self._visit(XNNPACKPassManager(program).transform(), visitor)

    def _program(
        self, nodes: list[Node], weights: dict[Node, torch.Tensor], fused: frozenset[Node]
    ) -> ExportedProgram:
        graph, stand_ins, copies = Graph(), StandIns(), {}
        for node in (*weights, *self.inputs):
            copies[node] = graph.placeholder(node.name)
            fake = stand_ins.tensor(node.meta["val"], fx.ranges(node))
            copies[node].meta = {"val": fake, "custom": node.meta.get("custom", {})}
        for node in nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            args, kwargs = map_arg((copy.args, copy.kwargs), lambda n: n.meta["val"])
            with stand_ins.mode, enable_python_dispatcher():
                copy.meta["val"] = copy.target(*args, **kwargs)  # type: ignore[operator]
            if node in fused:
                copy.meta[IS_IMPLICIT_Q_DQ_TAG] = True
        results = [copies[node] for node in self.outputs]
        for index, result in enumerate(results):
            if is_dequant(result) and result.meta.get(IS_IMPLICIT_Q_DQ_TAG):
                results[index] = graph.node_copy(result)  # An op took the original into itself.
                results[index].meta.pop(IS_IMPLICIT_Q_DQ_TAG)
        graph.output(tuple(results))

        buffers = {copies[node].name: data for node, data in weights.items()}
        inputs = [InputSpec(InputKind.BUFFER, TensorArgument(n), n, True) for n in buffers]
        for node in self.inputs:
            inputs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(copies[node].name), None))
        outputs = [
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in results
        ]
        verifier = EXIREdgeDialectVerifier(get_xnnpack_edge_compile_config(), class_only=True)
        return ExportedProgram(
            root=GraphModule(torch.nn.Module(), graph),
            graph=graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict=buffers,
            range_constraints={},
            module_call_graph=[],
            verifiers=[verifier],
        )

    def _visit(self, program: ExportedProgram, own_visitor: type | None) -> schema.XNNGraph:
        externals = generate_node_to_external_map(program, program.graph_module)
        visitors = get_node_visitors(program, externals, self.store)
        if own_visitor:
            visitor = own_visitor(program, externals, self.store)
            visitors[visitor.target] = visitor
        empty = schema.ConstantDataOffset(0, 0)
        graph = schema.XNNGraph("0", [], [], len(externals), [], [], [empty])
        ids: dict[Node, int] = {}
        for node in program.graph.nodes:
            if node.op != "call_function":
                continue
            visitor = visitors[node.target.__name__]
            visitor.define_node(node, graph, ids, node.meta.get("debug_handle", 0))
            if fx.op(node) is torch.ops.aten.convolution.default:
                batch, *others = map(is_dynamic, fx.shape(node))
                if batch and not any(others):
                    self.batched.add(ids[node])
        return graph


def fused_quantization(claim: Claim) -> frozenset[Node]:
    """The quantize and dequantize nodes that an upstream config's op takes into itself."""
    others = (node for node in claim.nodes if node is not claim.node)
    return frozenset(node for node in others if is_quant(node) or is_dequant(node))


class TrialSerializer:
    """Serializes upstream claims early, once for each form, to learn which of them raise."""

    def __init__(self, constants: Mapping[Node, torch.Tensor]) -> None:
        self._constants = constants
        self._refusals: dict[Hashable, Refusal | None] = {}

    def refusal_of(self, claim: Claim) -> Refusal | None:
        if not is_edge_op(claim.node.target) or fx.is_quantization(claim.node):
            return None  # Visitors know only the edge dialect.
        calls = sorted({node for node in claim.nodes if node.op == "call_function"})
        form = (claim.config, *map(self._form, calls))
        if form not in self._refusals:
            self._refusals[form] = self._try(claim, calls)
        return self._refusals[form]

    def _form(self, node: Node) -> str:
        """Ops, ranks, dtypes and whole numbers. Scales and sizes differ from layer to layer."""

        def outline(argument: Argument) -> Argument:
            if isinstance(argument, Node):
                kinds = [
                    (t.dtype, t.dim(), 1 in map(size_of, t.shape)) for t in fx.tensors(argument)
                ]
                return repr((kinds, argument in self._constants))
            is_scale = isinstance(argument, float) or fx.is_quantization(node)
            return None if is_scale else argument

        return repr((fx.op(node), map_aggregate((node.args, node.kwargs), outline)))

    def _try(self, claim: Claim, calls: list[Node]) -> Refusal | None:
        sources = (n for node in calls for n in node.all_input_nodes if n in self._constants)
        weights = {node: _real(self._constants[node]) for node in sources}
        try:
            Subgraph(calls, weights, claim.config.visitor, fused_quantization(claim))
        except Exception as error:
            while isinstance(error.__cause__, Exception):  # The pass manager wraps it.
                error = error.__cause__
            said = " ".join(str(error).split())[:200]
            reason = f"its visitor raises {type(error).__name__}: {said}"
            return Refusal(reason, Cause.ARGUMENT)
        return None


def _real(data: torch.Tensor) -> torch.Tensor:
    """Ones pass for scales, and zeros for zero points."""
    if not is_fake(data):
        return data
    return torch.full(data.shape, int(data.is_floating_point()), dtype=data.dtype)
