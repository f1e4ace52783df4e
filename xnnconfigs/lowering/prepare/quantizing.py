"""Makes the quantization plan before the `quantize` rewrite, and holds that rewrite to it."""

from collections import Counter
from collections.abc import Mapping

from xnnconfigs import fx
from xnnconfigs.analysis import inputs
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.core import marks
from xnnconfigs.core.config import Config, Technique
from xnnconfigs.core.errors import InputError, LoweringError
from xnnconfigs.core.phases import Phase
from xnnconfigs.core.progress import Progress, silent
from xnnconfigs.core.refusal import Cause
from xnnconfigs.lowering.prepare.editor import GraphEditor
from xnnconfigs.lowering.prepare.request import Request
from xnnconfigs.lowering.prepare.workspace import Workspace
from xnnconfigs.quantization.layers import Weights
from xnnconfigs.quantization.plan import PLANNED, ROUNDED, Layer, Method, Plan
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
        request: Request,
        selection: Selection,
        shares_tied_weights: bool = False,
        progress: Progress = silent,
    ) -> None:
        self.plan = Plan()
        self.layer_names: set[str] = set()
        self._request = request
        self._techniques = {config.body: config.name for config in selection.active(Technique)}
        self._planner = Planner(
            self.plan, request.recipe, self._techniques, shares_tied_weights, progress
        )
        self._methods: dict[Workspace, Method] = {}
        self._layers: list[Layer] = []

    def make_plan(self, spaces: Spaces) -> Counter[str]:
        """Leaves each layer's part of the plan on its node. Returns the techniques that it used."""
        weights = Weights(self.plan.weights)
        self._methods = {space: self._method(name, space) for name, space in spaces.items()}
        self._layers = []
        for space, method in self._methods.items():
            self._layers += weights.layers_of(
                space.graph, GraphEditor(space, self._request), method
            )
            self.plan.methods.append(method)
        self.layer_names.update(*(fx.module_names(layer.node) for layer in self._layers))
        self._planner.used.clear()
        self._planner.run(self._layers)
        for layer in self._layers:
            if layer.weight.format:
                layer.node.meta[PLANNED] = layer
        for method in self._methods.values():
            for node, rounding in method.roundings.items():
                node.meta[ROUNDED] = rounding
        return Counter({self._techniques[body]: n for body, n in self._planner.used.items()})

    def confirm(self) -> None:
        """After the rewrite, which takes the plan off each node that it quantizes."""
        for layer in self._layers:
            if layer.node.meta.pop(PLANNED, None):
                _leave_float(layer)
        for space, method in self._methods.items():
            method.quantized_model = Snapshot.of(space.program, space.specs)
        self._methods, self._layers = {}, []

    def _method(self, name: str | None, space: Workspace) -> Method:
        snapshot, example = Snapshot.of(space.program, space.specs), inputs.example(space.program)
        samples = self._request.samples.split_for(space.program, name, bool(snapshot.updated))
        return Method(name, snapshot, samples, [example] if example else [])


def _leave_float(layer: Layer) -> None:
    denial = marks.DENIED.of(layer.node) or {}
    reason = denial.get("reason", "a plugin lowers it")
    problem = f"Cannot quantize the layer {layer.module!r}: {reason}. {denial.get('advice', '')}"
    if denial.get("cause") == Cause.SWITCHED_OFF:
        raise InputError(problem)
    is_smoothed = layer.smoothing_target or layer.output_factors is not None
    if is_smoothed or denial.get("cause") == Cause.UNKNOWN:
        raise LoweringError(f"{problem} Or name the layer in keep_float.")
    layer.weight.why_float = reason
