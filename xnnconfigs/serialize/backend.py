"""The ahead-of-time half of the backend. The runtime half is stock's, and so is its name.

Stock's own preprocess retraces each delegate 18 times and knows one global table of visitors.
ExecuTorch picks a preprocess by comparing a delegate's id with class names, and then writes the
same id into the .pte. `_BackendId` finds this class, and reads "XnnpackBackend" from then on.
"""

from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs.serialize.emit import STEP, serialize

_ID = "xnnconfigs.backend_id"


class _BackendId(str):
    serialized = False

    def _key(self) -> str:
        return str.__str__(self) if self.serialized else XnnconfigsPreprocess.__name__

    def __eq__(self, other: object) -> bool:
        return self._key() == (other._key() if isinstance(other, _BackendId) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._key())


def delegation_spec(member: Node, tag: str) -> DelegationSpec:
    backend_id = _BackendId("XnnpackBackend")
    member.meta[_ID] = backend_id, member.graph.owning_module, tag
    return DelegationSpec(backend_id, [])


class XnnconfigsPreprocess(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: Any
    ) -> ExportedProgram:
        return edge_program  # Serializing changes no node, and a copy would double the weights.

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        blob, named_data = serialize(edge_program)
        for node in edge_program.graph.nodes:
            node.meta.pop(STEP, None)
            if _ID in node.meta:
                backend_id, owner, tag = node.meta.pop(_ID)
                backend_id.serialized = True
                # ExecuTorch would leave this copy of the nodes behind in a branch.
                owner.delete_submodule(f"fused_{tag}")
        return PreprocessResult(blob, debug_handle_map={}, data_store_output=named_data)
