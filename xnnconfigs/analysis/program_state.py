"""Which inputs of a program are constant, and which are state."""

from collections.abc import Iterable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.graph import behind
from xnnconfigs.compat.names import FakeTensor
from xnnconfigs.core import marks
from xnnconfigs.core.dtypes import HALVES, READABLE_ELEMENTS, SMALL_CONSTANT_BYTES
from xnnconfigs.core.sizes import Ranges, data_symbols, dynamic_count, size_of

_LIFTED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


class Constants:
    """What is known of a program before it runs."""

    def __init__(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        mutated = {spec.target for spec in signature.output_specs if spec.kind in _MUTATIONS}
        placeholders = program.graph.find_nodes(op="placeholder")
        declared = program.range_constraints.items()
        self._from_zero = [s for s, known in declared if known.lower == 0 and not data_symbols([s])]
        self.data: dict[Node, torch.Tensor] = {}
        self.state: dict[Node, str] = {}  # Mutated buffers and inputs, with their names.
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            name = spec.target or spec.arg.name
            may_change = signature.backward_signature or marks.SHARED_STATE.of(node)
            if name in mutated:
                self.state[node] = name
            elif spec.kind in _LIFTED and not may_change:
                self.data[node] = stored(program, name)
        self._program = program
        self._foldable: dict[Node, bool] = {}

    def can_fold(self, node: Node) -> bool:
        """Whether a call on constants can vanish into the lowering of its one user."""
        known = self._foldable

        def is_open(source: Node) -> bool:
            return source not in known and source not in self.data

        def sources(call: Node) -> Iterable[Node]:
            return filter(is_open, call.all_input_nodes) if _could_fold(call) else ()

        for step in behind(node, sources) if node not in known else ():
            known[step] = (
                _could_fold(step)
                and all(n in self.data or known[n] for n in step.all_input_nodes)
                and not grows(step, step.all_input_nodes)
            )
        return known[node]

    def forget_folds(self) -> None:
        """Call it once the graph has changed."""
        self._foldable.clear()

    @property
    def finals(self) -> dict[Node, Node]:
        """For each state, the node whose value it holds after a call."""
        targets = [spec.target for spec in self._program.graph_signature.output_specs]
        results = fx.results(self._program.graph)
        return {node: results[targets.index(name)] for node, name in self.state.items()}

    def ranges(self, node: Node) -> Ranges:
        return fx.ranges(node, self._from_zero)

    def note_small_contents(self) -> None:
        for node, data in self.data.items():
            note_contents(node, data)


def _could_fold(node: Node) -> bool:
    """A node with several users cannot join them all, so it stays a node."""
    if len(node.users) != 1 or not fx.is_pure(node) or fx.is_quantization(node):
        return False
    return bool(fx.dtype(node)) and has_fixed_size(node)


def note_contents(node: Node, data: torch.Tensor) -> None:
    """Lets every later dry run read a small constant."""
    plain = type(data) is torch.Tensor and not data.is_complex() and not data.is_meta
    if plain and data.numel() <= READABLE_ELEMENTS:
        marks.CONTENTS.put(node, data.flatten().tolist())


def is_fake(data: torch.Tensor) -> bool:
    """`partition` is shown fake weights."""
    return isinstance(data, FakeTensor)


def stored(program: ExportedProgram, name: str) -> torch.Tensor:
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    assert isinstance(tensor, torch.Tensor)
    return tensor.detach()


def drop_gradients(graph: Graph) -> None:
    """to_executorch cannot write a value that requires gradients back into a buffer."""
    for node in graph.find_nodes(op="placeholder"):
        if getattr(node.meta.get("val"), "requires_grad", False):
            node.meta["val"] = node.meta["val"].detach()


def bytes_of(nodes: list[Node]) -> int:
    return sum(t.numel() * t.element_size() for node in nodes for t in fx.tensors(node))


def has_fixed_size(node: Node) -> bool:
    results = fx.tensors(node)
    return bool(results) and not dynamic_count(size_of(n) for t in results for n in t.shape)


def grows(node: Node, sources: list[Node]) -> bool:
    """Whether storing a node's result, in place of its sources, would swell the file."""
    if fx.op(node) in fx.CASTS and fx.dtype(sources[0]) in HALVES:
        return False  # The serializer narrows it again.
    return bytes_of([node]) > bytes_of(sources) + SMALL_CONSTANT_BYTES
