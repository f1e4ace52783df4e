"""Which inputs of a program are constant, and which are state."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.builder.core import SMALL_CONSTANT_BYTES
from xnnconfigs.sizes import dynamic_count, size_of

SHARED_STATE = "xnnconfigs.shared_state"
_LIFTED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


class Constants:
    def __init__(self, program: ExportedProgram) -> None:
        signature = program.graph_signature
        mutated = {spec.target for spec in signature.output_specs if spec.kind in _MUTATIONS}
        placeholders = program.graph.find_nodes(op="placeholder")
        self.data: dict[Node, torch.Tensor] = {}
        self.state: dict[Node, str] = {}  # Mutated buffers and inputs, with their names.
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            name = spec.target or spec.arg.name
            if name in mutated:
                self.state[node] = name
            elif spec.kind in _LIFTED and not (
                signature.backward_signature or is_shared_state(node)
            ):
                self.data[node] = stored(program, name)


def is_shared_state(node: Node) -> bool:
    """Whether one method writes this buffer, and another only reads it."""
    return SHARED_STATE in (node.meta.get("custom") or {})


def stored(program: ExportedProgram, name: str) -> torch.Tensor:
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    assert isinstance(tensor, torch.Tensor)
    return tensor.detach()


def _bytes(nodes: list[Node]) -> int:
    return sum(t.numel() * t.element_size() for node in nodes for t in fx.tensors(node))


def has_fixed_size(node: Node) -> bool:
    results = fx.tensors(node)
    return bool(results) and not dynamic_count(size_of(n) for t in results for n in t.shape)


def grows(node: Node, sources: list[Node]) -> bool:
    """Whether storing a node's result, in place of its sources, would swell the file."""
    return _bytes([node]) > _bytes(sources) + SMALL_CONSTANT_BYTES
