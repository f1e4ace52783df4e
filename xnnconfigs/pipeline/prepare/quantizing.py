"""Makes the quantization plan before the `quantize` rewrite, and holds that rewrite to it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import inputs
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.claims.claim import Denial
from xnnconfigs.core.config import Config, Phase, TechniqueConfig
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.routine import Linking, Routines, regions_of
from xnnconfigs.core.split import Split
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.pipeline.prepare.workspace import Workspace
from xnnconfigs.quantization.calibration import recording
from xnnconfigs.quantization.calibration.samples import Sample
from xnnconfigs.quantization.layers import Weights
from xnnconfigs.quantization.mixed_precision.budget import Budget
from xnnconfigs.quantization.model import Method, Weight
from xnnconfigs.quantization.plan import NodePlan, Plan, Rotate
from xnnconfigs.quantization.planner import Planner
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.registry.selection import Selection

Spaces = Mapping[str | None, Workspace]
"""By method. Outside `lower`, they come one at a time and have no name."""


def follows_plan(config: Config) -> bool:
    return config.plugin == BUILTIN and config.phase is Phase.QUANTIZE


class Quantizer:
    def __init__(
        self,
        settings: RewriteSettings,
        selection: Selection,
        budget: Budget,
        progress: Progress,
        linking: Linking,
    ) -> None:
        self._linking = linking
        self.plan = Plan()
        self.quantized: dict[Method, Snapshot] = {}
        """Each method just after the plan was applied."""
        self.refused: dict[Weight, str] = {}
        """Why a weight that the plan rounds has stayed float."""
        self.routines: Routines = {}
        """Those that joined the regions when the plan was made."""
        self.layer_names: set[str] = set()
        self._settings = settings
        self._weights = Weights()
        techniques = sorted(selection.active(TechniqueConfig), key=lambda c: c.plugin != BUILTIN)
        self._planner = Planner(settings.quantization, techniques, budget, progress)
        self._methods: dict[Workspace, Method] = {}

    def make_plan(
        self, spaces: Spaces, routines: Routines, uncut: Mapping[str | None, ExportedProgram]
    ) -> Counter[str]:
        """Gives each workspace its part of the plan. Returns the techniques that it used."""
        self.routines = dict(routines)
        models = {name: Snapshot.of(space.program, space.specs) for name, space in spaces.items()}
        methods_by_name: dict[str | None, Method] = {}
        for name, program in uncut.items():
            methods_by_name |= self._methods_of(name, program, models)
        self._methods = {space: methods_by_name[name] for name, space in spaces.items()}
        guessing, exact = (
            {region for name in names for region in regions_of(name, routines)}
            for names in (self._linking.guessing, self._linking.exact)
        )
        planned = [method for method in self._methods.values() if method.name not in exact]
        used: Counter[str] = Counter()
        # These come first, so that `max_size` counts them and does not decide their formats.
        if apart := [method for method in planned if method.name in guessing]:
            budget = replace(self._planner.budget, max_size=None)
            used += self._extend(replace(self._planner, budget=budget), apart)
        used += self._extend(self._planner, [method for method in planned if method not in apart])
        for space, method in self._methods.items():
            nodes = self.plan.nodes.get(method, {})
            space.planned = {n: nodes[n.name] for n in space.graph.nodes if n.name in nodes}
            space.choices = self.plan.choices
        return used

    def _extend(self, planner: Planner, methods: list[Method]) -> Counter[str]:
        layers = [layer for method in methods for layer in self._weights.layers_of(method)]
        self.layer_names.update(*(fx.module_names(layer.node) for layer in layers))
        self.plan = planner.extended(self.plan, methods, layers)
        return Counter(self.plan.used)

    def confirm(self, refusals: Iterable[tuple[Node, Denial]]) -> None:
        """After the rewrite, with the nodes at which it refused."""
        refused = dict(refusals)
        for space, method in self._methods.items():
            for node in refused.keys() & space.planned.keys():
                self._leave_float(node, space.planned[node], refused[node].refusal)
            space.planned, space.choices = {}, {}
            self.quantized[method] = Snapshot.of(space.program, space.specs)
        self._methods = {}

    def _methods_of(
        self, name: str | None, program: ExportedProgram, models: Mapping[Any, Snapshot]
    ) -> dict[str | None, Method]:
        """The quantizer takes each region for a method, with the inputs that reach it."""
        is_cut, example = name not in models, inputs.example(program)
        whole = Snapshot.of_method(str(name), self.routines, models) if is_cut else models[name]
        samples = self._settings.samples.split_for(program, name, whole.is_stateful)
        examples = [example] if example else []
        if not is_cut:
            return {name: Method(name, whole, samples, examples)}
        calls = [sample.inputs for sample in samples.calibration]
        reached, shown = (
            recording.region_calls(whole, calls),
            recording.region_calls(whole, examples),
        )
        return {
            region: Method(
                region,
                models[region],
                Split([Sample(*each) for each in enumerate(found, 1)]),
                shown[region][:1],
            )
            for region, found in reached.items()
        }

    def _leave_float(self, node: Node, planned: NodePlan, refusal: Refusal) -> None:
        name = fx.module_of(node) or node.name
        problem = f"Cannot quantize the layer {name!r}: {refusal.reason}. {refusal.advice}"
        if refusal.cause is Cause.SWITCHED_OFF:
            raise InputError(problem)
        rotates = any(isinstance(each, Rotate) for each in planned.operands.values())
        changes_a_basis = planned.gets_new_basis or planned.gets_divided or planned.gives_new_basis
        if rotates or changes_a_basis or refusal.cause is Cause.UNKNOWN:
            raise LoweringError(f"{problem} Or name the layer in keep_float.")
        if planned.layer:
            self.refused[planned.layer.weight] = refusal.reason
