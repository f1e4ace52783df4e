"""Programs that share the caller's weights, and can be changed without touching the caller's."""

import copy

from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph


def with_graph(
    program: ExportedProgram, graph: Graph, signature: ExportGraphSignature
) -> ExportedProgram:
    return ExportedProgram(
        root=program.graph_module,
        graph=graph,
        graph_signature=signature,
        state_dict=dict(program.state_dict),
        range_constraints=program.range_constraints,
        module_call_graph=list(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )


def copied_graph(program: ExportedProgram) -> Graph:
    graph = copy.deepcopy(program.graph)
    for old, new in zip(program.graph.nodes, graph.nodes, strict=True):
        new.name = old.name  # Copying renames one that shadows a builtin, such as `input`.
    return graph
