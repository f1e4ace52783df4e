"""Runs the configs that claimed one delegate's nodes, into one XNNPACK graph."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from executorch.exir.tensor import dim_order_from_stride
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs._private import NamedDataStore
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.config import Config
from xnnconfigs.constants import Constants
from xnnconfigs.errors import PluginError, blamed_on
from xnnconfigs.partition import lowerings
from xnnconfigs.partition.operands import Operands
from xnnconfigs.partition.stages import staged
from xnnconfigs.refusal import Refusal
from xnnconfigs.serialize import flatbuffer
from xnnconfigs.serialize.fold import fold_into_weights
from xnnconfigs.serialize.islands import Island

STEP = "xnnconfigs.step"


@dataclass(frozen=True)
class Step:
    """What a node is to the config that claimed it."""

    config: Config
    group: int  # The nodes of a group are serialized together.
    leads: bool


def serialize(program: ExportedProgram) -> tuple[bytes, Any]:
    nodes, constants = list(program.graph.nodes), Constants(program).data
    steps: dict[Node, Step] = {n: n.meta[STEP] for n in nodes if n.op == "call_function"}
    builder, store = Builder(fx.ranges(next(iter(steps)))), NamedDataStore()
    values: dict[Node, Value] = {}
    operands = Operands(constants, lambda node: _is_folded(node, steps), values)

    arguments = [n for n in nodes if n.op == "placeholder" and n not in constants]
    inputs: dict[Tensor, int] = {}
    for index, node in enumerate(arguments):
        if fx.dtype(node):  # Sizes are passed too, and not read.
            order = _memory_order(node)
            tensor = Tensor(tuple(fx.shape(node)[dim] for dim in order), node.meta["val"].dtype)
            inputs[tensor], values[node] = index, builder._value(tensor, order)

    for run in _runs(nodes, steps):
        node, config = run[0], steps[run[0]].config
        builder._graph.debug_handle = node.meta.get("debug_handle", 0)
        if config.kind == "upstream":
            with blamed_on(str(config), f"to serialize {', '.join(map(fx.op_name, run[:8]))}"):
                values |= Island(run, constants, config.visitor, store).splice(builder, operands)
        elif steps[node].leads:
            results = lowerings.apply(config, builder, node, operands)
            if isinstance(results, Refusal):
                raise PluginError(f"{config} took {node.name}, then refused it: {results}")
            values |= results

    outputs: dict[Tensor, int] = {}
    for node in program.graph.output_node().args[0]:
        assert isinstance(node, Node)
        tensor = builder._dense(values[node], _memory_order(node))
        if not tensor.producer or tensor in outputs:
            source = tensor
            tensor = Tensor(source.shape, source.dtype, declaration=source.declaration)
            builder._graph.connect("Copy", [source], [tensor], {})
        outputs[tensor] = len(arguments) + len(outputs)
    fold_into_weights(outputs)
    blob = flatbuffer.write(inputs, outputs, len(arguments), builder._ranges, store)
    return blob, store.get_named_data_store_output()


def _is_folded(node: Node, steps: dict[Node, Step]) -> bool:
    step = steps.get(node)
    absorbed = step is not None and step.config.kind == "lowering" and not step.leads
    return absorbed and fx.is_pure(node) and not fx.is_quantization(node)


def _memory_order(node: Node) -> tuple[int, ...]:
    """The runtime passes a tensor's axes in the order in which they lie in memory."""
    fake = node.meta["val"]
    if fx.data_sizes(node):  # Sorting such strides would assume that the sizes are not 0.
        return tuple(fake.dim_order())
    return tuple(map(int, dim_order_from_stride(fake.stride(), fake.shape)))


def _runs(nodes: list[Node], steps: dict[Node, Step]) -> list[list[Node]]:
    """Single nodes for lowerings, and islands for upstream configs, in an order that works.

    A plugin's visitor gets an island of its own, where no convolution changes its layout.
    """
    groups = defaultdict(list)
    for node, step in steps.items():
        if step.config.kind == "upstream":
            groups[step.group].append(node)
    stock = [group for group in groups.values() if not steps[group[0]].config.ops]
    own = [group for group in groups.values() if steps[group[0]].config.ops]
    runs: dict[tuple[int, bool, int], list[Node]] = defaultdict(list)
    for index, unit in enumerate(staged(nodes, stock, own)):
        if unit.nodes[0] in steps:
            runs[unit.stage, unit.inside, 0 if unit.inside else index] += unit.nodes
    return [runs[key] for key in sorted(runs)]
