"""Cuts one program at its branches and loops, at any depth.

    a = f(x); b = cond(p(a), g, h, a); return k(b)   ->   call 0; branch(call 1, call 2); call 3

Only tensors pass between regions. Each region has its own copy of the weights that it reads, so
it packs and quantizes them as a plain method does, and it computes the sizes that it needs.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.analysis import control_flow
from xnnconfigs.analysis.control_flow import COND, NAMES, WHILE_LOOP, ControlFlow
from xnnconfigs.core import marks
from xnnconfigs.core.routine import Branch, Loop, RegionCall, Routine, Scan, Slot, Step, StepBlock
from xnnconfigs.pipeline.outline.region import Region, Source
from xnnconfigs.pipeline.outline.sizes import CannotCut, bound_by_both_sides
from xnnconfigs.pipeline.outline.values import CrossingValue, Values

aten = torch.ops.aten

_MOST_UNROLLED = 128
_PROVENANCE = ("stack_trace", "nn_module_stack")


@dataclass
class Pieces:
    routine: Routine
    regions: dict[str, ExportedProgram]
    places: dict[str, str]
    """Where each region lies, such as "the body of the scan at model.py:12"."""
    unused: list[RegionCall]
    """The routine calls these too, and they do nothing."""


@dataclass
class _OpenBlock:
    place: str
    region: Region
    steps: list[Step] = field(default_factory=list)
    made: set[Slot] = field(default_factory=set)  # By its branches and loops.
    regions: list[Region] = field(default_factory=list)


Names = dict[Node, Any]
"""What each node of a graph stands for: a `CrossingValue`, a list of them, or a number."""


def cut(name: str, source: Source) -> Pieces:
    """Raises `CannotCut`, and changes nothing of the program."""
    return _Cutter(name, source).pieces()


class _Cutter:
    def __init__(self, name: str, source: Source) -> None:
        self._name, self._source = name, source
        self._values = Values()
        self._places: dict[Region, str] = {}

    def pieces(self) -> Pieces:
        program, specs = self._source.program, self._source.specs
        _require_plain_inputs(self._source)
        names: Names = {}
        given = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
        slots = {node: Slot() for node in given}
        for node in specs:
            names[node] = self._values.of_placeholder(node, slots.get(node))
        block, state = self._open(""), _State(self._source)
        for buffer in state.read_apart:  # In a region of their own, so the others have no state.
            marks.SHARED_STATE.put(held := block.region.lifted(buffer), True)
            names[buffer] = CrossingValue(buffer, slot=block.region.output(held))
        block.steps.append(block.region.call)
        self._next_region(block)
        for buffer in state.local:
            names[buffer].is_constant = False
        self._copy_graph(program.graph, program.graph_module, names, block)

        last = block.region
        for node in given:  # The linker learns the method's inputs from it.
            last.input(slots[node], node)
        outputs = zip(program.graph_signature.output_specs, fx.results(program.graph), strict=True)
        for spec, result in outputs:
            value = names[result] if isinstance(result, Node) else result
            written, region = state.buffers.get(spec.target), last
            if written and written in state.local:
                region = value.region or last
                self._values.fetch(names[written], region)
            elif written:
                marks.SHARED_STATE.put(region.lifted(written), True)
            region.result(self._values.fetch(value, region), spec)
        block.steps.append(last.call)
        used = [region for region in self._places if region.has_effect or region is last]
        out_spec = program.call_spec.out_spec
        return Pieces(
            Routine(list(slots.values()), StepBlock(block.steps, last.call.outputs)),
            {r.call.region: r.program(out_spec if r is last else None) for r in used},
            {region.call.region: self._places[region] for region in used},
            [region.call for region in self._places if region not in used],
        )

    def _new_region(self, place: str) -> Region:
        region = Region(f"{self._name}/{len(self._places)}", self._source)
        self._places[region] = place
        return region

    def _open(self, place: str) -> _OpenBlock:
        region = self._new_region(place)
        return _OpenBlock(place, region, regions=[region])

    def _next_region(self, block: _OpenBlock) -> None:
        block.region = self._new_region(block.place)
        block.regions.append(block.region)

    def _copy_graph(
        self, graph: Graph, owner: GraphModule, names: Names, block: _OpenBlock
    ) -> list[Any]:
        """Returns what its results stand for."""
        for node in graph.nodes:
            if node.op == "get_attr" and not isinstance(getattr(owner, node.target), GraphModule):
                raise CannotCut("a body holds a tensor that is none of the program's")
            if node.op != "call_function":
                continue
            if node.target in NAMES:
                names[node] = self._control_flow(node, owner, names, block)
            elif node.target is operator.getitem and isinstance(names[node.args[0]], list):
                names[node] = names[node.args[0]][node.args[1]]
                if names[node].node is node.args[0]:
                    names[node].node = node
            else:
                if any(operand.op == "get_attr" for operand in node.all_input_nodes):
                    raise CannotCut(f"it calls {fx.op_name(node)}, which holds a graph")
                operands = {operand: names[operand] for operand in node.all_input_nodes}
                names[node] = self._values.of_call(node, operands, block.region)
        results = graph.output_node().args[0]
        listed = results if isinstance(results, tuple | list) else [results]
        return [names[each] if isinstance(each, Node) else each for each in listed]

    def _control_flow(
        self, node: Node, owner: GraphModule, names: Names, block: _OpenBlock
    ) -> list[CrossingValue]:
        flow = ControlFlow.of(node.target, torch.fx.node.map_arg(node.args, lambda n: names.get(n)))
        bodies, places = control_flow.bodies_of(node, owner), control_flow.parts_of(node)
        for inner in (each for body in bodies for each in body.graph.nodes):
            inner.meta |= {key: inner.meta.get(key) or node.meta.get(key) for key in _PROVENANCE}
        if _has_stacked_weights(flow):
            return self._unrolled(bodies[0], flow, block)
        operands = [flow.predicate] if node.target is COND else [*flow.carried, *flow.sequences]
        given = [self._values.slot_of(value, block.region) for value in operands]
        block.steps.append(block.region.call)
        outputs = [Slot() for _ in node.meta["val"]]
        count = len(flow.carried)
        step: Step
        if node.target is COND:
            then, otherwise = (
                self._body(b, [], flow.shared, p) for b, p in zip(bodies, places, strict=True)
            )
            bound_by_both_sides(node, [body.graph for body in bodies], self._source.ranges)
            step = Branch(given[0], then, otherwise, outputs)
        elif node.target is WHILE_LOOP:
            condition, body = (
                self._body(b, outputs, flow.shared, p) for b, p in zip(bodies, places, strict=True)
            )
            step = Loop(given, outputs, condition, body)
        else:
            carried, rows = outputs[:count], [Slot() for _ in flow.sequences]
            body = self._body(bodies[0], [*carried, *rows], flow.shared, places[0])
            step = Scan(given[:count], carried, given[count:], rows, body, outputs[count:])
        block.steps.append(step)
        block.made.update(outputs)
        self._next_region(block)
        return [CrossingValue(node, slot=slot) for slot in outputs]

    def _body(self, body: GraphModule, own: list[Slot], shared: list[Any], place: str) -> StepBlock:
        """Its first inputs are the slots that are its `own`."""
        block, placeholders = self._open(place), body.graph.find_nodes(op="placeholder")
        values = [
            CrossingValue(node, slot=slot) for node, slot in zip(placeholders, own, strict=False)
        ]
        names: Names = dict(zip(placeholders, [*values, *shared], strict=True))
        results = []
        for value in self._copy_graph(body.graph, body, names, block):
            is_own = isinstance(value, CrossingValue) and (
                value.region in block.regions or value.slot in block.made
            )
            results.append(self._values.slot_of(value, block.region, must_copy=not is_own))
        return StepBlock([*block.steps, block.region.call], results)

    def _unrolled(
        self, body: GraphModule, flow: ControlFlow, block: _OpenBlock
    ) -> list[CrossingValue]:
        """Layers whose weights are stacked each get their own, since a row cannot be packed."""
        carried, made = flow.carried, []
        placeholders = body.graph.find_nodes(op="placeholder")
        for index in range(fx.shape(flow.sequences[0].node)[0]):
            rows = [
                self._values.of_new(like, block.region, aten.select.int, sequence, 0, index)
                for like, sequence in zip(
                    placeholders[len(carried) :], flow.sequences, strict=False
                )
            ]
            names = dict(zip(placeholders, [*carried, *rows, *flow.shared], strict=True))
            results = self._copy_graph(body.graph, body, names, block)
            carried = results[: len(carried)]
            made.append(results[len(carried) :])
        stacks = zip(*made, strict=True)
        return carried + [self._values.of_stack(list(parts), block.region) for parts in stacks]


def _has_stacked_weights(flow: ControlFlow) -> bool:
    weights = [x for x in flow.sequences if x.is_constant and len(fx.shape(x.node)) > 2]
    return bool(weights) and 0 < fx.shape(weights[0].node)[0] <= _MOST_UNROLLED


def _require_plain_inputs(source: Source) -> None:
    kinds = {spec.kind for spec in source.specs.values()}
    if kinds & {InputKind.TOKEN, InputKind.CUSTOM_OBJ}:
        raise CannotCut("it has an op with side effects, or a custom object")
    if source.program.graph_signature.backward_signature:
        raise CannotCut("it is a training program")
    graphs = fx.graphs(source.program)
    if any(
        graph.find_nodes(op="call_function", target=aten.as_strided.default) for graph in graphs
    ):
        raise CannotCut("it reads a tensor's strides with as_strided")


class _State:
    """Sorts the buffers that a program writes by whether one region can keep them to itself."""

    def __init__(self, source: Source) -> None:
        graph, signature = source.program.graph, source.program.graph_signature
        lifted = {spec.target: node for node, spec in source.specs.items() if spec.target}
        part, parts = 0, {}  # Each stretch between two branches or loops has its number.
        for node in graph.nodes:
            is_cut = node.target in NAMES or any(
                node.target is operator.getitem and each.target in NAMES
                for each in node.all_input_nodes
            )
            part += 2 * (node.target in NAMES)
            parts[node] = part - is_cut
        self.buffers: dict[str | None, Node] = {}
        self.local: list[Node] = []
        self.read_apart: list[Node] = []
        for spec, final in zip(signature.output_specs, fx.results(graph), strict=True):
            if spec.kind not in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                continue
            buffer = self.buffers[spec.target] = lifted[spec.target]
            readers = {parts[user] for user in buffer.users}
            is_computed = final.op == "call_function" and parts[final] % 2 == 0
            is_local = is_computed and readers == {parts[final]}
            (self.local if is_local else self.read_apart).append(buffer)
