"""The ahead-of-time half of the backend. The runtime half is stock's, and so is its name.

Stock's own preprocess retraces each delegate 18 times and knows one global table of visitors.
"""

from dataclasses import dataclass

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from xnnconfigs.claims.claim import STEP, STORED
from xnnconfigs.compat.backend_id import BackendId, discard_fused_copy
from xnnconfigs.compat.names import NamedDataStore
from xnnconfigs.pipeline.serialize.emit import serialize

_TICKET = "xnnconfigs.ticket"


@dataclass(frozen=True)
class _Ticket:
    """Travels with one of a delegate's nodes, to what must be tidied once it is serialized."""

    backend_id: BackendId
    owner: GraphModule
    tag: str


def delegation_spec(member: Node, tag: str) -> DelegationSpec:
    backend_id = BackendId.finding(XnnconfigsPreprocess)
    assert member.graph.owning_module
    member.meta[_TICKET] = _Ticket(backend_id, member.graph.owning_module, tag)
    return DelegationSpec(backend_id, [])


class XnnconfigsPreprocess(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return edge_program  # Serializing changes no node, and a copy would double the weights.

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        store = NamedDataStore()
        blob = serialize(edge_program, store)
        for node in edge_program.graph.nodes:
            node.meta.pop(STEP, None)
            if ticket := node.meta.pop(_TICKET, None):
                ticket.backend_id.serialized = True
                discard_fused_copy(ticket.owner, ticket.tag)
        edge_program.graph.output_node().meta[STORED] = blob.stored
        named_data = store.get_named_data_store_output()
        return PreprocessResult(blob.data, debug_handle_map={}, data_store_output=named_data)
