"""Estimates how much of the results' error each weight's rounding causes, from backward passes.

A layer's error moves the results by its product with the gradient. The results get a random
gradient whose covariance is the loss's curvature: the Fisher information for logits.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.evaluation import Evaluator
from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization import heap, rounding
from xnnconfigs.quantization.calibration import input_of
from xnnconfigs.quantization.plan import Kind, Layer, Method, Plan, Weight
from xnnconfigs.quantization.samples import Calls

_ENOUGH_ROWS = 2048
_MOST_CALLS = 16


@dataclass(frozen=True)
class Source:
    """Of an error in one node's result."""

    error: Callable[[Node, Mapping[Node, Any], torch.Tensor], torch.Tensor]
    """Gets the node, its operands' values and its result."""
    axis: int  # Of the channels, whose errors go together.


def losses(
    plan: Plan, calls: Mapping[Method, Calls], progress: Callable[[str], object]
) -> dict[Weight, float]:
    """Each weight's share: a squared relative error, or for logits, twice the KL divergence."""
    sizes = outputs.vocabularies(method.float_model for method in plan.methods)
    total: dict[Weight, float] = defaultdict(float)
    for method, given in calls.items():
        layers = {
            layer.node.name: layer
            for weight in plan.weights
            for layer in weight.layers
            if weight.format and layer.method is method
        }
        sources = {name: _source_of(layer) for name, layer in layers.items()}
        for name, loss in _Probe(method, sources, sizes).losses(given, progress).items():
            total[layers[name].weight] += loss
    return total


def losses_by_node(
    method: Method, sources: Mapping[str, Source], calls: Calls, progress: Callable[[str], object]
) -> dict[str, float]:
    return _Probe(method, sources, outputs.vocabularies([method.float_model])).losses(
        calls, progress
    )


def _source_of(layer: Layer) -> Source:
    def error(node: Node, values: Mapping[Node, Any], result: torch.Tensor) -> torch.Tensor:
        return _error(layer, input_of(layer, node, values)).reshape(result.shape)

    return Source(error, 1 if layer.kind is Kind.CONVOLUTION else -1)


class _Probe:
    def __init__(
        self, method: Method, sources: Mapping[str, Source], vocabularies: set[int]
    ) -> None:
        self._sources = sources
        self._evaluator = Evaluator(method.float_model, self._observe)
        self._meanings = {
            outputs.before_picking(each.node_in(method.float_model)): each.meaning
            for each in outputs.measured(method.float_model, vocabularies)
        }
        self._generator = torch.Generator().manual_seed(0)
        self._results: dict[Node, torch.Tensor] = {}
        self._by_gradient: dict[str, float] = defaultdict(float)
        self._by_layer: dict[str, float] = defaultdict(float)

    def losses(self, calls: Calls, progress: Callable[[str], object]) -> dict[str, float]:
        rows = made = 0
        for call in calls[:_MOST_CALLS]:
            made += 1
            progress(f"weighing the layers: call {made}")
            with torch.enable_grad():
                self._evaluator.call(call)
            try:
                rows += self._backward()
            except RuntimeError:  # An op has no derivative. Each layer's own error must do.
                self._by_gradient.clear()
                break
            heap.trim()
            if rows >= _ENOUGH_ROWS:
                break
        return {layer: loss / made for layer, loss in (self._by_gradient or self._by_layer).items()}

    def _backward(self) -> int:
        """Gives the results' number of rows, and lets go of all that the last call kept."""
        results = {n: r for n, r in self._results.items() if r.requires_grad and r.numel()}
        self._results = {}
        gradients = [self._gradient(r.detach(), self._meanings[n]) for n, r in results.items()]
        torch.autograd.backward(list(results.values()), gradients)
        return sum(result.shape[:-1].numel() for result in results.values())

    def _gradient(self, result: torch.Tensor, meaning: outputs.Meaning | None) -> torch.Tensor:
        signs = torch.randint(2, result.shape, generator=self._generator) * 2.0 - 1
        if meaning is not outputs.Meaning.LOGITS:
            length = result.float().where(result.isfinite(), 0).norm().clamp(min=1e-30)
            return (signs / length).to(result.dtype)
        shares = result.float().softmax(-1)
        spread = signs.mul_(shares.sqrt())
        spread -= shares.mul_(spread.sum(-1, True))
        return (spread / result.shape[:-1].numel() ** 0.5).to(result.dtype)

    def _observe(self, node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        source = self._sources.get(node.name)
        if source and result.numel():
            with torch.no_grad():
                error = source.error(node, values, result)
                self._by_layer[node.name] += float(error.norm() / (result.norm() + 1e-30)) ** 2
            axis = min(source.axis, result.dim() - 1)

            def add(gradient: torch.Tensor | None) -> None:
                if gradient is not None:
                    moves = (gradient * error).sum(axis).nan_to_num()
                    self._by_gradient[node.name] += float(moves.square().sum())

            result.requires_grad_().register_hook(add)
        if node in self._meanings:
            self._results[node] = result
        return result


def _error(layer: Layer, x: torch.Tensor) -> torch.Tensor:
    """The layer's quantized result less its float one."""
    weight, remedy = layer.weight, layer.weight.remedy
    if layer.kind is Kind.EMBEDDING:
        ids = x.flatten()
        return _dequantized(weight, ids) - F.embedding(ids, weight.matrix).float()
    x = x.float()
    if convolution := convolution_of(layer.node):
        x = x.unsqueeze(0) if x.dim() < len(fx.shape(convolution.weight)) else x
        change = _dequantized(weight, slice(None)) - plain(weight.matrix).float()
        filters = convolution.from_rows(change)
        return torch.convolution(
            F.pad(x, convolution.extra_pad), filters, None, *convolution.geometry
        )
    if weight.rounded is None:
        return x @ (_dequantized(weight, slice(None)) - plain(weight.matrix)).t()
    rows = rounding.rounded_rows(x * remedy.input_factors if remedy else x)
    ordinary = x.index_fill(-1, remedy.float_channels, 0) if remedy else x
    got = rounding.quantized_matmul(rows, weight.rounded.values, weight.rounded.scales)
    return got - ordinary @ weight.matrix.float().t()


def _dequantized(weight: Weight, rows: torch.Tensor | slice) -> torch.Tensor:
    if weight.rounded is None:
        return plain(weight.matrix[rows]).half().float()
    found = rounding.dequantized(weight.rounded.values[rows], weight.rounded.scales[rows])
    return found * weight.remedy.input_factors if weight.remedy else found
