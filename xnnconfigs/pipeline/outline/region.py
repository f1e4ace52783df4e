"""One straight-line part of a program, while it is copied out into a program of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import stored
from xnnconfigs.compat.names import ValueRanges, assert_tensor_metadata, tree_structure, unsafe_view
from xnnconfigs.core.routine import RegionCall, Slot
from xnnconfigs.core.sizes import Size
from xnnconfigs.pipeline.outline.sizes import FreshSizes

aten = torch.ops.aten

_ORDER = [InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR, InputKind.USER_INPUT]
_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


@dataclass(frozen=True)
class Source:
    """The functional program that is being cut."""

    program: ExportedProgram
    specs: Mapping[Node, InputSpec]
    ranges: dict[Size, ValueRanges]
    """Those that the user has declared, and those that follow from the two sides of a branch."""


class Region:
    def __init__(self, name: str, source: Source) -> None:
        self.call = RegionCall(name, [], [])
        self.graph = Graph()
        self._source = source
        self._sizes = FreshSizes(source.ranges)
        self._specs: dict[Node, InputSpec] = {}
        self._data: dict[str, torch.Tensor] = {}
        self._inputs: dict[Slot, Node] = {}
        self.received: list[tuple[Node, Node]] = []
        """Each input, after the node whose value it gets."""
        self._outputs: list[tuple[Any, OutputSpec | None]] = []

    @property
    def has_effect(self) -> bool:
        return bool(self._outputs)

    def lifted(self, original: Node) -> Node:
        """Adds a weight or a buffer."""
        spec = self._source.specs[original]
        data = self._data[str(spec.target)] = stored(self._source.program, str(spec.target))
        return self._placeholder(original, spec, self._sizes.stored(data))

    def input(self, slot: Slot, original: Node, boxed: torch.dtype | None = None) -> Node:
        """Adds an input for a node's value, or for the tensor of dtype `boxed` that holds it."""
        if slot not in self._inputs:
            spec = self._source.specs.get(original)
            is_given = spec is not None and spec.kind is InputKind.USER_INPUT
            value = self._sizes.scalar(boxed) if boxed else self._sizes.like(original, is_given)
            if not spec or not is_given:
                spec = InputSpec(InputKind.USER_INPUT, TensorArgument(""), None)
            self._inputs[slot] = self._placeholder(original, spec, value)
            if not is_given:
                self._inputs[slot].meta.pop("custom", None)
            self.call.inputs.append(slot)
            self.received.append((original, self._inputs[slot]))
        return self._inputs[slot]

    def copy(self, original: Node, operand: Callable[[Node], Any]) -> Node | None:
        if original.target is assert_tensor_metadata:
            return None
        node = self.graph.node_copy(original, operand)
        if node.target in (aten.view.default, unsafe_view):  # Its operand's strides may change.
            node.target = aten.reshape.default
        self._sizes.infer(node, self._source.program.graph_module)
        return node

    def add(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(op, args, kwargs)
        self._sizes.infer(node, self._source.program.graph_module)
        return node

    def output(self, node: Node) -> Slot:
        """Hands a tensor to later steps, which take it to be contiguous."""
        if node.op == "placeholder" or not fx.tensors(node)[0].is_contiguous():
            node = self.add(aten.clone.default, node, memory_format=torch.contiguous_format)
        self._outputs.append((node, None))
        self.call.outputs.append(Slot())
        return self.call.outputs[-1]

    def result(self, value: Any, spec: OutputSpec) -> None:
        """Adds one of the program's own outputs: a result, or the value that it writes."""
        self._outputs.append((value, spec))
        if spec.kind in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            self.call.outputs.append(Slot())

    def program(self, out_spec: Any = None) -> ExportedProgram:
        """`out_spec` is the structure of the results, if they are not a flat tuple."""
        inputs = sorted(self._specs, key=lambda node: _ORDER.index(self._specs[node].kind))
        for node in reversed(inputs):
            if node is not (first := next(iter(self.graph.nodes))):
                first.prepend(node)
        outputs = [(value, _spec_of(value, spec)) for value, spec in self._outputs]
        outputs.sort(key=lambda pair: pair[1].kind not in _WRITES)
        self.graph.output(tuple(value for value, _ in outputs))
        count = sum(spec.kind is OutputKind.USER_OUTPUT for _, spec in outputs)
        in_spec = tree_structure(((0,) * len(self.call.inputs), {}))
        signature = ModuleCallSignature([], [], in_spec, out_spec or tree_structure((0,) * count))
        listed = self._source.program.state_dict
        return ExportedProgram(
            root=GraphModule(torch.nn.Module(), self.graph),
            graph=self.graph,
            graph_signature=ExportGraphSignature(
                [self._specs[node] for node in inputs], [spec for _, spec in outputs]
            ),
            state_dict={name: listed[name] for name in self._data if name in listed},
            range_constraints=self._sizes.ranges,
            module_call_graph=[ModuleCallEntry("", signature)],
            constants={name: x for name, x in self._data.items() if name not in listed},
            verifiers=self._source.program.verifiers,
        )

    def _placeholder(self, original: Node, spec: InputSpec, value: Any) -> Node:
        node = self.graph.placeholder(original.name)
        node.target = node.name
        node.meta = {"val": value, "custom": original.meta.get("custom") or {}}
        argument = SymIntArgument("") if isinstance(value, torch.SymInt) else spec.arg
        self._specs[node] = replace(spec, arg=replace(argument, name=node.name))
        return node


def _spec_of(value: Any, spec: OutputSpec | None) -> OutputSpec:
    if spec is None:
        return OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(value.name), None)
    return (
        replace(spec, arg=replace(spec.arg, name=value.name)) if isinstance(value, Node) else spec
    )
