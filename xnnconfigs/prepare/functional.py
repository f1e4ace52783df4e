"""The copy of a program that rewrites start from."""

import copy

from torch.export import ExportedProgram

from xnnconfigs.core import marks
from xnnconfigs.prepare.copies import with_graph
from xnnconfigs.prepare.dynamism import with_results_apart


def functional_copy(original: ExportedProgram) -> ExportedProgram:
    """A graph of our own, which shares the caller's weights and remembers its sizes' names."""
    functional = with_results_apart(original).run_decompositions({})
    for node in functional.graph.nodes:
        bound = node.meta.get("unbacked_bindings")
        if bound and not marks.SIZE_NAMES.of(node):
            marks.SIZE_NAMES.put(node, [str(symbol) for symbol in bound])
    return with_graph(functional, functional.graph, copy.deepcopy(functional.graph_signature))
