"""What `quantize=` costs in accuracy, and which layers cause it. All of it runs eagerly."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.core.config import Rewrite
from xnnconfigs.core.refusal import Refusal
from xnnconfigs.job import Settings
from xnnconfigs.prepare.editor import GraphEditor
from xnnconfigs.prepare.functional import functional_copy
from xnnconfigs.prepare.run import Tally, apply, normalize
from xnnconfigs.prepare.workspace import Workspace
from xnnconfigs.registry.newcomers import plain_name
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.report.collect import module_of
from xnnconfigs.support.constants import stored

_QUANTIZE = "quantize"
_SHOWN = 5


@dataclass(frozen=True)
class Accuracy:
    """A quantized file beside the float model, on the first inputs."""

    cosine: float
    error: float
    """The root mean square of the difference, as a share of that of the float results."""
    layers: dict[str, float]
    """The error that each layer causes when it alone is quantized, the greatest first."""

    @classmethod
    def between(cls, got: list[Any], wanted: list[Any], layers: dict[str, float]) -> "Accuracy":
        ours, theirs = flat(got), flat(wanted)
        cosine = torch.cosine_similarity(ours, theirs, 0) if ours.shape == theirs.shape else 0
        return cls(float(cosine), distance(ours, theirs), layers)

    def __str__(self) -> str:
        lines = [f"Against the float model: cosine {self.cosine:.5f}, error {self.error:.1e}."]
        total = sum(error**2 for error in self.layers.values()) or 1
        for name, error in list(self.layers.items())[:_SHOWN]:
            lines.append(f"{error**2 / total:6.1%} of it from {name}")
        if self.layers:
            lines.append("Name such layers in keep_float, or with --keep-float.")
        return "\n".join(lines)


def flat(results: list[Any]) -> torch.Tensor:
    """All ordinary floating-point results as one vector."""
    tensors = [r for r in results if isinstance(r, torch.Tensor) and r.is_floating_point()]
    joined = torch.cat([torch.zeros(1), *(t.flatten() for t in tensors)]).double()
    return joined.where(joined.abs() < 1e9, 0)


def distance(got: torch.Tensor, wanted: torch.Tensor) -> float:
    if got.shape != wanted.shape:  # Rounding has changed a data-dependent size.
        return 1.0
    return ((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()


class QuantizedModel:
    """The float graph, with a quantized form beside each layer that `quantize` would change."""

    def __init__(self, program: ExportedProgram, settings: Settings) -> None:
        space = self._space = Workspace(functional_copy(program), settings.selection)
        normalize(space)
        self._forms: dict[Node, Node] = {}
        for config in settings.selection.active(Rewrite):
            if config.plugin == BUILTIN and plain_name(config.name) == _QUANTIZE:
                self._add_forms(config, GraphEditor(space, settings.request))
                break
            apply(config, space, settings.request, Tally())
        lifted = {n: s for n, s in space.specs.items() if s.kind != InputKind.USER_INPUT}
        self._inputs = [node for node in space.specs if node not in lifted]
        self._first = {n: stored(space.program, str(s.target)) for n, s in lifted.items()}

    def run(self, calls: list[list[Any]]) -> list[list[Any]]:
        """The results of each call with all layers quantized. State carries over."""
        held, results = dict(self._first), []
        by_name = {name: node for node, name in self._space.constants.state.items()}
        for inputs in calls:
            outputs = self._evaluate(
                held | dict(zip(self._inputs, inputs, strict=True)), self._forms
            )
            for spec, output in zip(self._specs(), outputs, strict=True):
                if spec.target:
                    held[by_name[spec.target]] = output
            results.append(self._returned(outputs))
        return results

    def errors_by_layer(self, inputs: list[Any]) -> dict[str, float]:
        exact = self._first | dict(zip(self._inputs, inputs, strict=True))
        wanted = flat(self._returned(self._evaluate(exact, {})))
        layers: dict[str, dict[Node, Node]] = {}
        for node, form in self._forms.items():
            layers.setdefault(module_of(node) or node.name, {})[node] = form
        errors = {}
        for name, forms in layers.items():
            changed = set(forms)
            for node in self._space.graph.nodes:
                if changed.intersection(node.all_input_nodes):
                    changed.add(node)
            known = {node: value for node, value in exact.items() if node not in changed}
            errors[name] = distance(flat(self._returned(self._evaluate(known, forms))), wanted)
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def _add_forms(self, config: Rewrite, editor: GraphEditor) -> None:
        for node in [n for n in self._space.graph.nodes if fx.op(n) in config.ops]:
            with suppress(Refusal), self._space.attempt(node):
                if form := config.body(editor, node):
                    self._forms[node] = form

    def _specs(self) -> list[OutputSpec]:
        return self._space.program.graph_signature.output_specs

    def _returned(self, outputs: list[Any]) -> list[Any]:
        pairs = zip(self._specs(), outputs, strict=True)
        return [output for spec, output in pairs if spec.kind == OutputKind.USER_OUTPUT]

    @torch.no_grad()
    def _evaluate(self, values: dict[Node, Any], forms: dict[Node, Node]) -> list[Any]:
        """Adds to `values` what the outputs need, with `forms` in place of their float nodes."""
        graph = self._space.graph
        needed = {graph.output_node()}
        for node in reversed(graph.nodes):
            if node in needed and node not in values:
                needed.update([forms[node]] if node in forms else node.all_input_nodes)
        for node in graph.nodes:
            if node not in needed or node in values or node.op == "output":
                continue
            if node in forms:
                values[node] = values[forms[node]]
            elif node.op == "get_attr":
                values[node] = getattr(graph.owning_module, str(node.target))
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = fx.op(node)(*args, **kwargs)
        return list(map_arg(fx.results(graph), values.__getitem__))
