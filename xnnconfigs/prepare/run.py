"""Copies a program, applies each rewrite in turn, and shields what the lowerings will take."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.config import Config
from xnnconfigs.errors import InputError, blamed_on, unknown
from xnnconfigs.partition.claims import Claim, Denial
from xnnconfigs.partition.tags import drop_gradients
from xnnconfigs.prepare.copies import with_graph
from xnnconfigs.prepare.dynamism import with_results_apart
from xnnconfigs.prepare.editor import GraphEditor
from xnnconfigs.prepare.twins import needs_twin, twin_of
from xnnconfigs.refusal import Refusal
from xnnconfigs.report.collect import remember_denial
from xnnconfigs.selection import Selection

aten = torch.ops.aten


def rewritten(
    functional: ExportedProgram,
    selection: Selection,
    size_bounds: int | Mapping[str, int] | None,
    unshielded: Collection[Any],
    fired: Counter[str],
) -> ExportedProgram:
    graph = GraphEditor(functional, selection, size_bounds)
    _normalize(graph)
    for config in selection.configs:
        if config.kind == "rewrite" and selection.is_on(config):
            fired[config.name] += _apply(config, graph)
    _unshare_dequantization(graph)
    for node in list(graph._graph.nodes):
        if needs_twin(fx.op(node)) and not _is_quantized(node):
            verdict = graph._judge.lowering_for(node)
            if isinstance(verdict, Denial):
                remember_denial(node, verdict)
            elif isinstance(verdict, Claim) and fx.op(node) not in unshielded:
                node.target = twin_of(fx.op(node))
    return with_results_apart(graph._finish())


def functional_copy(original: ExportedProgram) -> ExportedProgram:
    """A graph of our own, which shares the caller's weights and remembers its sizes' names."""
    functional = with_results_apart(original).run_decompositions({})
    for node in functional.graph.nodes:
        if bound := node.meta.get("unbacked_bindings"):
            names = {fx.SIZE_NAMES: [str(symbol) for symbol in bound]}
            node.meta["custom"] = names | node.meta.get("custom", {})
    return with_graph(functional, functional.graph, copy.deepcopy(functional.graph_signature))


def _normalize(graph: GraphEditor) -> None:
    for node in list(graph._graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph._graph.erase_node(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # A rewrite may change the strides before it.
        elif node.op == "output":  # A loaded program repeats bindings here, and they go stale.
            node.meta.pop("unbacked_bindings", None)
    drop_gradients(graph._graph)


def check_bounds(size_bounds: Any, programs_sizes: set[str]) -> None:
    for name in size_bounds if isinstance(size_bounds, Mapping) else ():
        if name not in programs_sizes:
            known = ", ".join(sorted(programs_sizes)) or "none"
            raise InputError(f"{unknown('size', name, ())} The program's are: {known}.")


def _apply(config: Config, graph: GraphEditor) -> int:
    count = 0
    for node in list(graph._graph.nodes):
        if node.op != "call_function" or (config.ops and fx.op(node) not in config.ops):
            continue
        graph._anchor = node
        with blamed_on(str(config), f"on {fx.op_name(node)} (node {node.name})"):
            try:
                result = config.body(graph, node)
            except Refusal as raised:
                result = raised
            if isinstance(result, Refusal):
                remember_denial(node, Denial(config.name, result))
            elif result is not None:
                _check_replacement(node, result)
                graph.replace(node, result) if result is not node else None
                count += 1
    graph._end_rewrite()
    return count


def _check_replacement(node: Node, result: Any) -> None:
    if not isinstance(result, Node):
        raise TypeError(f"it returned {result!r}, not a node, a Refusal or None")
    if fx.dtype(node) and result is not node:
        old, new = fx.shape(node), fx.shape(result)
        differs = len(old) != len(new) or any(
            a != b and not (fx.is_dynamic(a) or fx.is_dynamic(b))
            for a, b in zip(old, new, strict=True)
        )
        if differs or fx.dtype(node) != fx.dtype(result):
            raise ValueError(
                f"it replaced {fx.dtype(node)}{list(old)} by {fx.dtype(result)}{list(new)}"
            )


def _is_quantized(node: Node) -> bool:
    """Such a node is for upstream's configs, which know it by its ATen name."""
    known = fx.base_name(node) in ("linear", "max_pool2d", "elu")
    return known and any(map(fx.is_quantization, node.all_input_nodes))


def _unshare_dequantization(graph: GraphEditor) -> None:
    """Gives each user its own dequantize, since a quantized kernel takes that node into itself."""
    for node in list(graph._graph.nodes):
        if fx.op_name(node).endswith("dequantize_per_tensor.default"):
            for user in list(node.users)[1:]:
                with graph._graph.inserting_before(user):
                    user.replace_input_with(node, graph._graph.node_copy(node))
