"""Applies each rewrite in turn, and shields what the lowerings will take."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import drop_gradients
from xnnconfigs.claims.claim import Claim, Denial, remember_denial
from xnnconfigs.compat.names import OpOverload, assert_tensor_metadata, unsafe_view
from xnnconfigs.core import marks
from xnnconfigs.core.config import NodeRewrite, Rewrite, Upstream
from xnnconfigs.core.errors import PluginError, blamed_on
from xnnconfigs.core.refusal import Failure, Refusal
from xnnconfigs.core.routine import Routine
from xnnconfigs.core.widened import plain
from xnnconfigs.pipeline.prepare import decomposing, state
from xnnconfigs.pipeline.prepare.dynamism import with_results_apart
from xnnconfigs.pipeline.prepare.editor import GraphEditor
from xnnconfigs.pipeline.prepare.opaque_ops import needs_opaque_form, opaque_form
from xnnconfigs.pipeline.prepare.quantizing import Quantizer, Spaces, follows_plan
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.pipeline.prepare.workspace import Workspace
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.registry.selection import Selection

aten = torch.ops.aten
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
# Upstream's configs know the quantized forms of these by their ATen names.
_QUANTIZED_UPSTREAM = (aten.linear.default, aten.max_pool2d.default, aten.elu.default)


@dataclass
class RewriteLog:
    """What the rewrites did, and where they refused."""

    fired: Counter[str] = field(default_factory=Counter)
    near_misses: list[tuple[Node, Denial]] = field(default_factory=list)
    thresholds: set[int] = field(default_factory=set)


class Outlining(Protocol):
    """What cuts programs at their branches and loops."""

    obstacle: str
    routines: dict[str, Routine]
    places: dict[str, str]

    def regions_of(
        self,
        name: str | None,
        program: ExportedProgram,
        specs: Mapping[Node, InputSpec],
        is_last_chance: bool,
    ) -> dict[str, ExportedProgram]:
        """Returns the programs that take its place, or none."""


def run_rewrites(
    programs: Mapping[str | None, ExportedProgram],
    selection: Selection,
    settings: RewriteSettings,
    quantizer: Quantizer,
    outliner: Outlining,
    unshielded: Collection[OpOverload],
    log: RewriteLog,
) -> dict[Any, ExportedProgram]:
    """Changes the functional programs, and returns them or the regions that they were cut into.

    All go through one rewrite before the next, since they are quantized by one plan. The ops in
    `unshielded` keep their ATen names.
    """
    done: list[Rewrite] = []

    def opened(program: ExportedProgram) -> Workspace:
        space = Workspace(program, selection, links_loops=not outliner.obstacle)
        normalize(space)
        return space

    def outlined(spaces: Spaces, is_last_chance: bool) -> dict[str | None, Workspace]:
        """A body's region catches up on the rewrites that have not seen it."""
        found: dict[str | None, Workspace] = {}
        for name, space in spaces.items():
            regions = outliner.regions_of(name, space.program, space.specs, is_last_chance)
            new: Spaces = {region: opened(program) for region, program in regions.items()}
            for region, part in new.items():
                is_body = outliner.places[str(region)] != outliner.places.get(str(name), "")
                for config in done if is_body else ():
                    apply(config, part, settings, log)
            log.thresholds.update(space.thresholds)
            found |= outlined(new, is_last_chance) or {name: space}
        return found

    spaces = outlined({name: opened(program) for name, program in programs.items()}, False)
    if len(spaces) > 1:
        _mark_shared_filters(spaces.values())
    for config in selection.active(Rewrite):
        is_planned = settings.is_lossy and follows_plan(config)
        if is_planned:
            log.fired += quantizer.make_plan(spaces, outliner.routines, programs)
        for space in spaces.values():
            apply(config, space, settings, log)
        if is_planned:
            quantizer.confirm(m for m in log.near_misses if m[1].config == config.name)
        done.append(config)
        spaces = outlined(spaces, False)
    spaces = outlined(spaces, True)
    log.thresholds.update(*(space.thresholds for space in spaces.values()))
    return {name: _finished(space, unshielded) for name, space in spaces.items()}


def _mark_shared_filters(spaces: Collection[Workspace]) -> None:
    """They are known by their shape and their first weights."""
    filters = [
        {
            node: (data.shape, repr(plain(data[:1]).flatten()[:32].tolist()))
            for node, data in space.constants.data.items()
            if node.users and data.dim() == 4
        }
        for space in spaces
    ]
    methods = Counter(outline for each in filters for outline in set(each.values()))
    for node in (node for each in filters for node in each if methods[each[node]] > 1):
        marks.SHARED_FILTER.put(node, True)


def _finished(space: Workspace, unshielded: Collection[OpOverload]) -> ExportedProgram:
    _unshare_dequantization(space)
    state.set_results_apart(space)
    state.note_zero_buffers(space)
    _shield(space, unshielded)
    decompositions = decomposing.for_missing_kernels(space)
    program = with_results_apart(space.finish())
    return program.run_decompositions(decompositions) if decompositions else program


def normalize(space: Workspace) -> None:
    for node in list(space.graph.nodes):
        if node.target is assert_tensor_metadata:
            space.graph.erase_node(node)
        elif node.target in (aten.view.default, unsafe_view):
            node.target = aten.reshape.default  # A rewrite may change the strides before it.
        elif node.op == "output":  # A loaded program repeats bindings here, and they go stale.
            node.meta.pop("unbacked_bindings", None)
    drop_gradients(space.graph)


def apply(config: Rewrite, space: Workspace, settings: RewriteSettings, log: RewriteLog) -> None:
    """Runs one rewrite over the whole graph."""
    graph = GraphEditor(space, settings)

    @cache
    def step() -> NodeRewrite:
        """A pass starts at its first node, so that a graph without its ops costs nothing."""
        return (
            config.body(graph, space.graph) if config.is_graph_pass else partial(config.body, graph)
        )

    for node in list(space.graph.nodes):
        if node not in space.planned and not _is_offered(config, space, node):
            continue
        refusal = None
        try:
            with blamed_on(str(config), f"on {fx.op_name(node)} (node {node.name})"):
                try:
                    with space.attempt(node):
                        log.fired[config.name] += _replace(graph, node, step()(node))
                except Refusal as raised:
                    refusal = raised
        except PluginError as error:
            if config.plugin != BUILTIN:
                raise
            refusal = Failure(config.name, error)
        if refusal:
            denial = Denial(config.name, refusal)
            remember_denial(node, denial)
            log.near_misses.append((node, denial))
    space.tidy()


def _is_offered(config: Rewrite, space: Workspace, node: Node) -> bool:
    if node.op != "call_function" or (config.ops and fx.op(node) not in config.ops):
        return False
    return not (marks.RESERVED.of(node) or _feeds_a_loop(node) or _gives_way(config, space, node))


def _feeds_a_loop(node: Node) -> bool:
    """A loop's operands must not share memory, so their copies stay."""
    is_copy = fx.op(node) is aten.clone.default
    return is_copy and any(user.target is torch.ops.higher_order.scan for user in node.users)


def _gives_way(config: Rewrite, space: Workspace, node: Node) -> bool:
    """A built-in rewrite of an op leaves the calls that a plugin lowers, unless it quantizes."""
    if config.plugin != BUILTIN or not config.ops or fx.op(node) not in space.selection.plugin_ops:
        return False
    if follows_plan(config) or any(map(fx.is_quantization, node.all_input_nodes)):
        return False
    first, verdict = space.selection.candidates(node)[0], space.support.lowering_for(node)
    is_taken = isinstance(verdict, Claim) and verdict.config.plugin != BUILTIN
    return is_taken or isinstance(first, Upstream)


def _replace(graph: GraphEditor, node: Node, result: object) -> bool:
    if isinstance(result, Refusal):
        raise result
    if result is None:
        return False
    if isinstance(result, list) and result:
        readers = {node: 0} if fx.dtype(node) else {n: n.args[1] for n in node.users if n.users}
        replacements = {reader: result[cast(int, index)] for reader, index in readers.items()}
    elif isinstance(result, Node):
        replacements = {} if result is node else {node: result}
    else:
        raise TypeError(f"it returned {result!r}, not a node, a Refusal or None")
    for old, new in replacements.items():
        _check_replacement(old, new)
        graph.replace(old, new)
    return True


def _check_replacement(node: Node, result: Node) -> None:
    if not fx.dtype(node):
        return
    old, new = fx.shape(node), fx.shape(result)
    differs = len(old) != len(new) or any(
        a != b and not (fx.is_dynamic(a) or fx.is_dynamic(b)) for a, b in zip(old, new, strict=True)
    )
    if differs or fx.dtype(node) != fx.dtype(result):
        raise ValueError(
            f"it replaced {fx.dtype(node)}{list(old)} by {fx.dtype(result)}{list(new)}"
        )


def _unshare_dequantization(space: Workspace) -> None:
    """Gives each user its own dequantize, since a quantized kernel takes that node into itself."""
    for node in space.graph.find_nodes(op="call_function", target=_DEQUANTIZE):
        for user in list(node.users)[1:]:
            with space.graph.inserting_before(user):
                user.replace_input_with(node, space.graph.node_copy(node))


def _shield(space: Workspace, unshielded: Collection[OpOverload]) -> None:
    """Makes opaque each op that a lowering takes, and that would be decomposed."""
    for node in space.graph.nodes:
        op = fx.op(node)
        quantized = op in _QUANTIZED_UPSTREAM and any(map(fx.is_quantization, node.all_input_nodes))
        if quantized or marks.RESERVED.of(node) or not needs_opaque_form(op):
            continue
        verdict = space.support.lowering_for(node)
        if isinstance(verdict, Denial):
            remember_denial(node, verdict)
        elif isinstance(verdict, Claim) and op not in unshielded:
            node.target = opaque_form(op)
