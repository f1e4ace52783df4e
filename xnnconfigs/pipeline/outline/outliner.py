"""Keeps the routines of one lowering, and adds one for each program that it cuts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec
from torch.fx import Node

from xnnconfigs.analysis.control_flow import bodies_of, nested_in
from xnnconfigs.analysis.layers import is_layer
from xnnconfigs.core.routine import Routine, Slot, StepBlock
from xnnconfigs.core.sizes import data_symbols
from xnnconfigs.pipeline.outline.cutting import cut
from xnnconfigs.pipeline.outline.region import Source
from xnnconfigs.pipeline.outline.sizes import CannotCut


@dataclass
class Outliner:
    obstacle: str = ""
    """Why this flow cannot link regions, if it cannot."""
    routines: dict[str, Routine] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """The branch or loop that each region is in."""
    uncut: dict[str | None, str] = field(default_factory=dict)
    """Why each of these programs keeps its control flow."""

    def regions_of(
        self,
        name: str | None,
        program: ExportedProgram,
        specs: Mapping[Node, InputSpec],
        is_last_chance: bool,
    ) -> dict[str, ExportedProgram]:
        """Returns none for a program that stays whole for now.

        Only layers in a body need an early cut, for the quantizer's sake. Otherwise the rewrites
        first see the whole graph. A cut that fails may work once a rewrite has bounded a size.
        """
        self.uncut.pop(name, None)
        nested = nested_in(program.graph, program.graph_module)
        inner = (n for each in nested for body in bodies_of(*each) for n in body.graph.nodes)
        if not nested or not (is_last_chance or any(map(is_layer, inner))):
            return {}
        if self.obstacle or name is None:
            self.uncut[name] = self.obstacle
            return {}
        in_order = {node: specs[node] for node in program.graph.find_nodes(op="placeholder")}
        declared = {s: r for s, r in program.range_constraints.items() if not data_symbols([s])}
        try:
            pieces = cut(name, Source(program, in_order, declared))
        except CannotCut as reason:
            self.uncut[name] = str(reason)
            return {}
        self.routines[name] = pieces.routine
        self.routines |= {
            call.region: Routine([Slot() for _ in call.inputs], StepBlock())
            for call in pieces.unused
        }
        outer = self.places.get(name, "")
        self.places |= {region: place or outer for region, place in pieces.places.items()}
        return pieces.regions
