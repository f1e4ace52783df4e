"""The copy of a program that rewrites start from."""

import copy

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.strides import viewed
from xnnconfigs.compat.assertions import let_nms_keep_nothing
from xnnconfigs.compat.guards import forget_derived_ranges
from xnnconfigs.compat.names import OpOverload, SpecViolationError, schema_of
from xnnconfigs.core import marks
from xnnconfigs.core.dtypes import HALVES
from xnnconfigs.pipeline.prepare.body_constants import with_body_constants_lifted
from xnnconfigs.pipeline.prepare.copies import copied_graph, with_graph
from xnnconfigs.pipeline.prepare.dynamism import with_results_apart

aten = torch.ops.aten
_STRIDED = (aten.as_strided.default, aten.diagonal.default, aten.unfold.default)


def functional_copy(original: ExportedProgram) -> ExportedProgram:
    """A graph of our own, which shares the caller's weights and remembers its sizes' names."""
    forget_derived_ranges(original)
    lifted = with_body_constants_lifted(original)
    program = _with_plain_strided_writes(with_results_apart(_with_explicit_dtypes(lifted)))
    try:
        functional = program.run_decompositions({})
    except SpecViolationError:
        functional = _with_sources_cloned(program).run_decompositions({})
    let_nms_keep_nothing(functional.graph)
    for node in functional.graph.nodes:
        bound = node.meta.get("unbacked_bindings")
        if bound and not marks.SIZE_NAMES.of(node):
            marks.SIZE_NAMES.put(node, [str(symbol) for symbol in bound])
    return with_graph(functional, functional.graph, copy.deepcopy(functional.graph_signature))


def _with_explicit_dtypes(program: ExportedProgram) -> ExportedProgram:
    """Names the dtype of each result that got it from a default other than float32."""
    if not any(map(_has_another_default, program.graph.nodes)):
        return program
    graph = copied_graph(program)
    for node in filter(_has_another_default, list(graph.nodes)):
        if "dtype" in fx.arguments(node):
            node.update_kwarg("dtype", fx.dtype(node))
            continue
        # Such as a quotient of integers. Its first operand now brings the dtype.
        first = next(operand for operand in node.all_input_nodes if fx.dtype(operand))
        with graph.inserting_before(node):
            cast = graph.call_function(aten._to_copy.default, (first,), {"dtype": fx.dtype(node)})
        cast.meta["val"] = first.meta["val"].to(fx.dtype(node))
        node.replace_input_with(first, cast)
    return with_graph(program, graph, program.graph_signature)


def _has_another_default(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or fx.dtype(node) not in (torch.float64, *HALVES):
        return False
    operands = [tensor for operand in node.all_input_nodes for tensor in fx.tensors(operand)]
    if node.target.namespace != "aten" or any(
        t.is_floating_point() or t.is_complex() for t in operands
    ):
        return False
    return fx.arguments(node).get("dtype") is None


def _with_plain_strided_writes(program: ExportedProgram) -> ExportedProgram:
    """torch cannot undo a chain of views with as_strided in it, nor rightly undo unfold.

    write(x[1:].as_strided(...)[0])  ->  write(x.as_strided(...))
    """
    if not any(map(_strided_base, program.graph.nodes)):
        return program
    graph = copied_graph(program)
    for write in list(graph.nodes):
        if base := _strided_base(write):
            target = fx.tensors(write.all_input_nodes[0])[0]
            layout = list(target.shape), list(target.stride()), target.storage_offset()
            with graph.inserting_before(write):
                view = graph.call_function(aten.as_strided.default, (base, *layout))
            view.meta["val"] = target
            write.update_arg(0, view)
    return with_graph(program, graph, program.graph_signature)


def _strided_base(write: Node) -> Node | None:
    """The tensor that owns the memory, for a write through such views of fixed sizes."""
    if not _is_write(write):
        return None
    chain = [write.all_input_nodes[0]]
    while earlier := chain[-1].all_input_nodes[0] if _is_write(chain[-1]) else viewed(chain[-1]):
        chain.append(earlier)
    if not any(fx.op(view) in _STRIDED for view in chain):
        return None
    chain = chain[: next((at + 1 for at, view in enumerate(chain) if _copies(view)), None)]
    target = fx.tensors(chain[0])[0]
    is_fixed = all(
        type(n) is int for n in (*target.shape, *target.stride(), target.storage_offset())
    )
    return chain[-1] if is_fixed and fx.dtype(chain[-1]) == target.dtype else None


def _copies(view: Node) -> bool:
    """`contiguous`, `reshape` and `to` count as views, and copy when they must."""
    source = viewed(view)
    if source is None or not isinstance(view.target, OpOverload):
        return False
    args, kwargs = map_arg((view.args, view.kwargs), lambda each: each.meta["val"])
    result = view.target(*args, **kwargs)
    return result.untyped_storage() is not fx.tensors(source)[0].untyped_storage()


def _is_write(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not node.args or not fx.dtype(node):
        return False
    aliasing = schema_of(node.target).arguments[0].alias_info
    return bool(aliasing and aliasing.is_write) and torch.Tag.inplace_view not in node.target.tags


def _with_sources_cloned(program: ExportedProgram) -> ExportedProgram:
    """torch cannot give two buffers one final value, as after `a.copy_(x); b.copy_(x)`."""
    graph = copied_graph(program)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        source = write.all_input_nodes[-1]
        with graph.inserting_before(write):
            clone = graph.call_function(aten.clone.default, (source,))
        clone.meta["val"] = source.meta["val"]
        write.update_arg(1, clone)
    return with_graph(program, graph, program.graph_signature)
