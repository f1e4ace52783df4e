"""The copy of a program that rewrites start from."""

import copy

import torch
from torch.export import ExportedProgram

from xnnconfigs.compat.names import SpecViolationError
from xnnconfigs.core import marks
from xnnconfigs.lowering.prepare.copies import copied_graph, with_graph
from xnnconfigs.lowering.prepare.dynamism import with_results_apart


def functional_copy(original: ExportedProgram) -> ExportedProgram:
    """A graph of our own, which shares the caller's weights and remembers its sizes' names."""
    program = with_results_apart(original)
    try:
        functional = program.run_decompositions({})
    except SpecViolationError:
        functional = _with_sources_cloned(program).run_decompositions({})
    for node in functional.graph.nodes:
        bound = node.meta.get("unbacked_bindings")
        if bound and not marks.SIZE_NAMES.of(node):
            marks.SIZE_NAMES.put(node, [str(symbol) for symbol in bound])
    return with_graph(functional, functional.graph, copy.deepcopy(functional.graph_signature))


def _with_sources_cloned(program: ExportedProgram) -> ExportedProgram:
    """torch cannot give two buffers one final value, as after `a.copy_(x); b.copy_(x)`."""
    graph = copied_graph(program)
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        source = write.all_input_nodes[-1]
        with graph.inserting_before(write):
            clone = graph.call_function(torch.ops.aten.clone.default, (source,))
        clone.meta["val"] = source.meta["val"]
        write.update_arg(1, clone)
    return with_graph(program, graph, program.graph_signature)
