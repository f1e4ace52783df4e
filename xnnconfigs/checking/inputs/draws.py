"""Fixes the random numbers in a copy of a program, so that its results can be compared."""

from dataclasses import replace

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.selections import is_draw
from xnnconfigs.compat.names import tree_structure
from xnnconfigs.core import marks

aten = torch.ops.aten
_FIXED = 0.375


def draws_of(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if fx.dtype(node) and is_draw(node)]


def fix_draws(program: ExportedProgram) -> None:
    """Changes a functional copy. Each draw gives one number, and its operands become results.

    y = draw(p)  ->  y = draw(p) * 0 + 0.375, and p is returned
    """
    graph, results = program.graph, []
    for draw in draws_of(program):
        results += [n for n in draw.all_input_nodes if fx.dtype(n) and n.op != "placeholder"]
        number = _FIXED if fx.tensors(draw)[0].is_floating_point() else 0
        marks.FIXED_DRAW.put(draw, True)
        with graph.inserting_after(draw):
            zeros = graph.call_function(aten.mul.Tensor, (draw, 0))
        with graph.inserting_after(zeros):
            fixed = graph.call_function(aten.add.Tensor, (zeros, number))
        zeros.meta["val"] = fixed.meta["val"] = draw.meta["val"]
        draw.replace_all_uses_with(fixed, lambda user, zeros=zeros: user is not zeros)  # type: ignore[misc]
    output, specs = graph.output_node(), program.graph_signature.output_specs
    output.args = ((*fx.results(graph), *results),)
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in results]
    for spec, result in zip(specs, fx.results(graph), strict=True):
        if isinstance(result, Node):
            spec.arg = type(spec.arg)(result.name)
    count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
    root = program.module_call_graph[0]
    assert root.signature
    signature = replace(root.signature, out_spec=tree_structure((0,) * count))
    program.module_call_graph[0] = replace(root, signature=signature)
    program.graph_module.recompile()
