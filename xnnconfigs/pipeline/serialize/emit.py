"""Runs the configs that claimed one delegate's nodes, into one XNNPACK graph."""

from collections import defaultdict

import torch
from executorch.exir.tensor import dim_order_from_stride
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants
from xnnconfigs.analysis.stages import staged
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor, ops_behind
from xnnconfigs.builder.layout import Layout
from xnnconfigs.builder.value import value_of
from xnnconfigs.claims import lowerings
from xnnconfigs.claims.claim import STEP, Step
from xnnconfigs.claims.operands import Operands
from xnnconfigs.claims.upstream.subgraph import Subgraph
from xnnconfigs.compat.names import NamedDataStore
from xnnconfigs.core.config import Lowering, Upstream
from xnnconfigs.core.errors import PluginError, blamed_on
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.refusal import Refusal
from xnnconfigs.pipeline.serialize import flatbuffer
from xnnconfigs.pipeline.serialize.fold import fold_into_weights
from xnnconfigs.pipeline.serialize.int8_filters import quantize_filters
from xnnconfigs.pipeline.serialize.narrow import narrow_constants
from xnnconfigs.pipeline.serialize.splice import Splice
from xnnconfigs.pipeline.serialize.static_int8 import use_int8_kernels
from xnnconfigs.pipeline.serialize.weight_cache import avoid_weight_cache


@torch_defaults()
def serialize(program: ExportedProgram, store: NamedDataStore) -> flatbuffer.Blob:
    """The blob of one delegate. Its constants go to `store`."""
    return _Emitter(program).blob(store)


class _Emitter:
    def __init__(self, program: ExportedProgram) -> None:
        self._graph = program.graph
        constants = Constants(program)
        self._constants = constants.data
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        self._steps: dict[Node, Step] = {node: node.meta[STEP] for node in calls}
        self._layout = Layout(constants.ranges(calls[0]))
        self._builder = Builder(self._layout)
        self._values: dict[Node, Value] = {}
        self._operands = Operands(self._constants, self._is_folded, self._values)

    def blob(self, store: NamedDataStore) -> flatbuffer.Blob:
        placeholders = self._graph.find_nodes(op="placeholder")
        arguments = [node for node in placeholders if node not in self._constants]
        # Sizes are passed too, and not read.
        inputs = {self._input(n): position for position, n in enumerate(arguments) if fx.dtype(n)}
        for run in self._runs():
            self._emit(run)
        outputs: dict[Tensor, int] = {}
        for position, node in enumerate(fx.results(self._graph), len(arguments)):
            outputs[self._output(node, outputs)] = position
        use_int8_kernels(outputs)
        quantize_filters(ops_behind(outputs))
        fold_into_weights(outputs)
        narrow_constants(ops_behind(outputs))
        inlines_weights = avoid_weight_cache(ops_behind(outputs), inputs, self._layout)
        externals = flatbuffer.Externals(inputs, outputs, len(arguments) + len(outputs))
        return flatbuffer.write(externals, self._layout.ranges, store, inlines_weights)

    def _input(self, node: Node) -> Tensor:
        order = _memory_order(node)
        tensor = Tensor(tuple(fx.shape(node)[dim] for dim in order), node.meta["val"].dtype)
        self._values[node] = value_of(self._builder, tensor, order)
        return tensor

    def _output(self, node: Node, earlier: dict[Tensor, int]) -> Tensor:
        """Each output needs a node of its own that writes it."""
        value = self._values[node]
        if fx.dtype(node) == torch.bfloat16:
            value = self._builder.cast(value, torch.bfloat16)
        tensor = self._layout.dense(value, _memory_order(node))
        if tensor.producer and tensor not in earlier:
            return tensor
        copy = Tensor(tensor.shape, tensor.dtype, declaration=tensor.declaration)
        self._layout.graph.connect("Copy", [tensor], [copy], {})
        return copy

    def _emit(self, run: list[Node]) -> None:
        node = run[0]
        config = self._steps[node].config
        self._layout.graph.debug_handle = node.meta.get("debug_handle", 0)
        if isinstance(config, Upstream):
            with blamed_on(str(config), f"to serialize {', '.join(map(fx.op_name, run[:8]))}"):
                subgraph = Subgraph(run, self._constants, config.visitor)
                self._values |= Splice(subgraph, self._builder, self._layout).results(
                    self._operands
                )
        elif self._steps[node].leads:
            results = lowerings.apply(config, self._builder, node, self._operands)
            if isinstance(results, Refusal):
                raise PluginError(f"{config} took {node.name}, then refused it: {results}")
            self._values |= results

    def _is_folded(self, node: Node) -> bool:
        step = self._steps.get(node)
        absorbed = step is not None and isinstance(step.config, Lowering) and not step.leads
        return absorbed and fx.is_pure(node) and not fx.is_quantization(node)

    def _runs(self) -> list[list[Node]]:
        """Single nodes for lowerings, and subgraphs for upstream configs, in a valid order.

        A plugin's visitor gets an island of its own, where no convolution changes its layout.
        """
        groups = defaultdict(list)
        for node, step in self._steps.items():
            if isinstance(step.config, Upstream):
                groups[step.group].append(node)
        stock = [group for group in groups.values() if not self._steps[group[0]].config.ops]
        own = [group for group in groups.values() if self._steps[group[0]].config.ops]
        runs: dict[tuple[int, bool, int], list[Node]] = defaultdict(list)
        for index, unit in enumerate(staged(list(self._graph.nodes), stock, own)):
            if unit.nodes[0] in self._steps:
                runs[unit.stage, unit.inside, 0 if unit.inside else index] += unit.nodes
        return [runs[key] for key in sorted(runs)]


def _memory_order(node: Node) -> tuple[int, ...]:
    """The runtime passes a tensor's axes in the order in which they lie in memory."""
    fake = node.meta["val"]
    if fx.data_sizes(node):  # Sorting such strides would assume that the sizes are not 0.
        return tuple(fake.dim_order())
    return tuple(map(int, dim_order_from_stride(fake.stride(), fake.shape)))
