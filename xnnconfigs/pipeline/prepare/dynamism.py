"""Keeps later traces from fixing a dynamic size at its example value, and tells when one does."""

import copy

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.guards import keep_bounds
from xnnconfigs.core.errors import warn
from xnnconfigs.core.sizes import LARGEST, Ranges, Shape, size_of
from xnnconfigs.pipeline.prepare.copies import copied_graph, with_graph


def with_results_apart(program: ExportedProgram) -> ExportedProgram:
    """Copies each result whose shape equals another tensor's at the example sizes alone.

    A trace compares the shape of a view that is returned with that of its base. If the examples
    agree, it takes the two as equal for good. Inside a delegate, the copy costs nothing.
    """
    indices = _lookalike_results(program)
    if not indices:
        return program
    graph, signature = copied_graph(program), copy.deepcopy(program.graph_signature)
    results = fx.results(graph)
    for index in indices:
        view = results[index]
        with graph.inserting_before(graph.output_node()):
            results[index] = graph.call_function(torch.ops.aten.clone.default, (view,))
        results[index].meta = {k: v for k, v in view.meta.items() if k != "unbacked_bindings"}
        signature.output_specs[index].arg = TensorArgument(results[index].name)
    graph.output_node().args = (tuple(results),)
    return with_graph(program, graph, signature)


def _lookalike_results(program: ExportedProgram) -> list[int]:
    shapes: dict[Shape, set[Shape]] = {}
    for node in filter(fx.dtype, program.graph.nodes):
        shapes.setdefault(_example_shape(node), set()).add(fx.shape(node))
    indices = []
    for index, node in enumerate(fx.results(program.graph)):
        is_returned = program.graph_signature.output_specs[index].kind == OutputKind.USER_OUTPUT
        is_computed = isinstance(node, Node) and fx.dtype(node) and node.op != "placeholder"
        if is_returned and is_computed and len(shapes[_example_shape(node)]) > 1:
            indices.append(index)
    return indices


def _example_shape(node: Node) -> Shape:
    sizes = node.meta["val"].shape
    return tuple((isinstance(s, torch.SymInt) and s.node.hint) or size_of(s) for s in sizes)


def _dynamic_axes(program: ExportedProgram) -> dict[str, torch.SymInt]:
    return {
        f"axis {axis} of the input {node.name!r}": size
        for node in filter(fx.dtype, program.graph.find_nodes(op="placeholder"))
        for axis, size in enumerate(node.meta["val"].shape)
        if fx.is_dynamic(size_of(size))
    }


class DynamicInputs:
    """The dynamic sizes of the inputs of one lowering, as they were before any trace of ours."""

    def __init__(self) -> None:
        self._axes: list[tuple[str, torch.SymInt]] = []

    def add(self, program: ExportedProgram) -> None:
        self._axes += _dynamic_axes(program).items()
        keep_bounds(program)

    def check(self, program: ExportedProgram) -> None:
        """Warns of each size that a trace has fixed or narrowed."""
        keep_bounds(program)
        for name, size in _dynamic_axes(program).items():
            declared = program.range_constraints.get(size_of(size))
            assert size.node.shape_env is not None
            most = Ranges(size.node.shape_env.var_to_range).upper(size_of(size))
            if declared is not None and most < min(declared.upper, LARGEST):
                warn(f"Tracing cut the bound of {name} from {declared.upper} to {most}.")
        for name, size in self._axes:
            now = size_of(size)
            if not fx.is_dynamic(now):
                warn(
                    f"Tracing fixed {name} at its example size, so the .pte is right for "
                    f"{now} alone. Export again with an example size that no other axis has."
                )
        self._axes = []
