"""Runs a graph eagerly, call after call, and frees each value after its last reader."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node

from xnnconfigs.analysis import control_flow
from xnnconfigs.compat.names import assert_scalar, aten_op
from xnnconfigs.core import marks, routine
from xnnconfigs.core.routine import Routines, regions_of

T = TypeVar("T")
Observer = Callable[[Node, Mapping[Node, Any], Any], Any]
"""Gets a node, the values of its operands and its result. Returns the result to go on with."""


@dataclass(frozen=True)
class Snapshot:
    """A functional program as it was at one point. Later rewrites do not change it."""

    graph: Graph  # Its nodes have the names of the program's.
    owner: GraphModule  # It holds the branches and loops.
    stored: dict[Node, Any]  # The constants, and the first value of each buffer.
    inputs: list[Node]
    buffers: dict[Node, str]  # With their names, by which methods share them.
    updated: dict[int, Node]  # The buffer that each of these results is written to.
    returned: list[int]
    written: Sequence[int] = ()  # These results are the inputs that the program writes to.
    linked: "Linked | None" = None
    """For a method of several regions. The other fields are those of its last region."""

    @classmethod
    def of(
        cls, program: ExportedProgram, specs: Mapping[Node, InputSpec] | None = None
    ) -> "Snapshot":
        """`specs` stands in for the signature's while the program is being rewritten."""
        signature, graph = program.graph_signature, Graph(program.graph_module)
        if specs is None:
            placeholders = program.graph.find_nodes(op="placeholder")
            specs = dict(zip(placeholders, signature.input_specs, strict=True))
        copies: dict[Node, Node] = {}
        for node in program.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
        tensors = {**program.constants, **program.state_dict}
        lifted = {s.target: copies[n] for n, s in specs.items() if s.kind != InputKind.USER_INPUT}
        outputs = list(enumerate(signature.output_specs))
        return cls(
            graph=graph,
            owner=program.graph_module,
            stored={node: tensors.get(str(name)) for name, node in lifted.items() if node.users},
            buffers={
                copies[n]: str(s.target) for n, s in specs.items() if s.kind == InputKind.BUFFER
            },
            inputs=[copies[n] for n, spec in specs.items() if spec.kind == InputKind.USER_INPUT],
            updated={at: lifted[s.target] for at, s in outputs if s.target and s.target in lifted},
            returned=[at for at, spec in outputs if spec.kind == OutputKind.USER_OUTPUT],
            written=[at for at, spec in outputs if spec.kind == OutputKind.USER_INPUT_MUTATION],
        )

    @classmethod
    def of_method(
        cls, name: str, routines: Routines, regions: Mapping[str, "Snapshot"]
    ) -> "Snapshot":
        called = regions_of(name, routines)
        if name not in routines:
            return regions[name]
        linked = Linked(name, routines, {region: regions[region] for region in called})
        return replace(regions[called[-1]], linked=linked)

    @property
    def regions(self) -> list["Snapshot"]:
        return list(self.linked.regions.values()) if self.linked else [self]

    @property
    def nodes(self) -> list[Node]:
        """Those of all its regions."""
        return [node for region in self.regions for node in region.graph.nodes]

    @property
    def is_stateful(self) -> bool:
        return any(region.updated for region in self.regions)

    @cached_property
    def facts(self) -> "_SnapshotFacts":
        """For the analyses."""
        return _SnapshotFacts(self)

    @property
    def results(self) -> list[Any]:
        """The nodes, or numbers, that the caller gets."""
        results: Any = self.graph.output_node().args[0]
        return [results[at] for at in self.returned]

    @property
    def as_the_runtime_returns(self) -> "Snapshot":
        """The same, with the inputs that it writes to before its results."""
        return replace(self, returned=[*self.written, *self.returned], written=())

    def reached_from(self, is_source: Callable[[Node], bool]) -> set[Node]:
        """The nodes that depend on a source, in this call or through a buffer in a later one."""
        finals: Any = self.graph.output_node().args[0]
        buffers = {finals[at]: buffer for at, buffer in self.updated.items()}
        waiting = list(filter(is_source, self.graph.nodes))
        if self.linked and any(is_source(n) for n in self.nodes if n.graph is not self.graph):
            waiting += self.graph.find_nodes(op="placeholder")
        found = set(waiting)
        for node in waiting:
            new = {*node.users, buffers.get(node, node)} - found
            found |= new
            waiting += new
        return found

    def up_to(self, results: Sequence[Node]) -> "Snapshot":
        """The part that gives these nodes' values, and writes no buffer."""
        needed, graph = set(results), Graph()
        for node in reversed(self.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        copies: dict[Node, Node] = {}
        for node in self.graph.nodes:
            if node in needed or node in self.inputs:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in results])
        stored = {copies[node]: data for node, data in self.stored.items() if node in needed}
        inputs = [copies[node] for node in self.inputs]
        return Snapshot(graph, self.owner, stored, inputs, {}, {}, list(range(len(results))))


@dataclass(frozen=True)
class Linked:
    name: str
    routines: Routines
    regions: Mapping[str, Snapshot]


class _SnapshotFacts:
    def __init__(self, snapshot: Snapshot) -> None:
        state = set(snapshot.updated.values())
        self._constants = {
            node: data.detach()
            for node, data in snapshot.stored.items()
            if isinstance(data, torch.Tensor) and node not in state
            if not marks.SHARED_STATE.of(node)
        }
        self._memo: dict[Hashable, Any] = {}

    def value(self, node: object) -> torch.Tensor | None:
        return self._constants.get(node) if isinstance(node, Node) else None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]


class Evaluator(Interpreter):
    """One run of a snapshot. Its buffers carry over from call to call."""

    def __init__(
        self,
        snapshot: Snapshot,
        observer: Observer | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        """Evaluators with the same `state` share their buffers of one name."""
        super().__init__(snapshot.owner, graph=snapshot.graph)
        self.extra_traceback = False
        self._snapshot = snapshot
        self._observer = observer
        self._state = {} if state is None else state
        self._is_accepted = True
        self.bodies_run: set[GraphModule] = set()
        """The branches, and the bodies of loops, that its calls have entered."""
        linked = snapshot.linked.regions if snapshot.linked else {}
        self._regions = {
            name: Evaluator(region.as_the_runtime_returns, observer, self._state)
            for name, region in linked.items()
        }

    def call(self, inputs: Sequence[Any], is_accepted: bool = True) -> list[Any]:
        """`is_accepted` says that the model is known to take these inputs.

        The trace's assertions are then left out, as in the file, since they may assume that a
        dynamic size is at least 2. Otherwise an exception leaves the buffers as they were, which
        takes more memory.
        """
        self._is_accepted = is_accepted
        snapshot, state = self._snapshot, self._state
        if linked := snapshot.linked:
            found = routine.run(linked.name, inputs, linked.routines, self._call_region)
            return found[len(snapshot.written) :]
        names = {node: snapshot.buffers.get(node, node.name) for node in snapshot.updated.values()}
        values: dict[Node, Any] = dict.fromkeys(snapshot.graph.find_nodes(op="placeholder"))
        values |= {node: _detached(data) for node, data in snapshot.stored.items()}
        values |= {
            n: state[name] for n, name in (snapshot.buffers | names).items() if name in state
        }
        values |= dict(zip(snapshot.inputs, map(_detached, inputs), strict=True))
        if self._observer:
            values |= {node: self._observer(node, {}, values[node]) for node in snapshot.inputs}
        for name in names.values() if is_accepted else ():
            state.pop(name, None)
        results = self.run(initial_env=values, enable_io_processing=False)
        self.env = {}
        state |= {names[node]: _detached(results[at]) for at, node in snapshot.updated.items()}
        return [results[at] for at in snapshot.returned]

    def run_node(self, n: Node) -> Any:
        if self._is_accepted and aten_op(n.target) is assert_scalar:
            return None
        result = super().run_node(n)
        return self._observer(n, self.env, result) if self._observer else result

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in control_flow.NAMES:
            return control_flow.evaluate(target, args, self._run_body)
        return target(*args, **kwargs)

    def _call_region(self, name: str, inputs: list[Any]) -> list[Any]:
        return self._regions[name].call(inputs)

    def _run_body(self, body: GraphModule, inputs: list[Any]) -> Any:
        self.bodies_run.add(body)
        inner = Interpreter(body)
        inner.extra_traceback = False
        inner.call_function = self.call_function  # type: ignore[method-assign]
        return inner.run(*inputs, enable_io_processing=False)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
