"""Keeps later traces from fixing a dynamic size at its example value, and tells when one does."""

import copy
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.prepare.copies import with_graph
from xnnconfigs.sizes import size_of


def with_results_apart(program: ExportedProgram) -> ExportedProgram:
    """Copies each result whose shape equals another tensor's at the example sizes alone.

    A trace compares the shape of a view that is returned with that of its base. If the examples
    agree, it takes the two as equal for good. Inside a delegate, the copy costs nothing.
    """
    places = _lookalike_results(program)
    if not places:
        return program
    graph, signature = copy.deepcopy(program.graph), copy.deepcopy(program.graph_signature)
    for old, new in zip(program.graph.nodes, graph.nodes, strict=True):
        new.name = old.name  # Copying renames one that shadows a builtin, such as `input`.
    results = list(graph.output_node().args[0])
    for place in places:
        view = results[place]
        with graph.inserting_before(graph.output_node()):
            results[place] = graph.call_function(torch.ops.aten.clone.default, (view,))
        results[place].meta = {k: v for k, v in view.meta.items() if k != "unbacked_bindings"}
        signature.output_specs[place].arg = TensorArgument(results[place].name)
    graph.output_node().args = (tuple(results),)
    return with_graph(program, graph, signature)


def _lookalike_results(program: ExportedProgram) -> list[int]:
    shapes: dict[Any, set[Any]] = {}
    for node in filter(fx.dtype, program.graph.nodes):
        shapes.setdefault(_example_shape(node), set()).add(fx.shape(node))
    results = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    return [
        place
        for place, (spec, node) in enumerate(results)
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node) and fx.dtype(node)
        if node.op != "placeholder" and len(shapes[_example_shape(node)]) > 1
    ]


def _example_shape(node: Node) -> tuple[Any, ...]:
    sizes = node.meta["val"].shape
    return tuple((isinstance(s, torch.SymInt) and s.node.hint) or size_of(s) for s in sizes)


def dynamic_inputs(program: ExportedProgram) -> list[tuple[str, torch.SymInt]]:
    return [
        (f"axis {axis} of the input {node.name!r}", size)
        for node in filter(fx.dtype, program.graph.find_nodes(op="placeholder"))
        for axis, size in enumerate(node.meta["val"].shape)
        if fx.is_dynamic(size_of(size))
    ]


def warn_of_fixed(sizes: list[tuple[str, torch.SymInt]]) -> None:
    for name, size in sizes:
        if not fx.is_dynamic(fixed := size_of(size)):
            warnings.warn(
                f"Tracing fixed {name} at its example size, so the .pte is right for {fixed} alone."
                " Export again with an example size that no other axis has.",
                stacklevel=2,
            )
