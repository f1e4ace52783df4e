"""Estimates how much of the results' error each source of noise causes, from backward passes.

An error moves the results by its product with the gradient. The results get a random gradient
whose covariance is the loss's curvature: the Fisher information for logits. So a loss is twice the
KL divergence for logits, and else a squared relative error.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.core import heap
from xnnconfigs.core.progress import FEWER, Progress, counted
from xnnconfigs.quantization.calibration.evaluation import QuickEvaluator
from xnnconfigs.quantization.calibration.samples import Calls
from xnnconfigs.quantization.model import Method

LOGITS = (Meaning.LOGITS, Meaning.CLASSES, Meaning.LIKELY_CLASSES)
_MOST_CALLS = 32
_QUICKER = f"{FEWER}, or name one format with --quantize int4g32 or --disable static_int8"
_LEAST_SHARE = 1e-12  # Smaller ones would lead to denormal numbers, which are slow.
Effect = Callable[[torch.Tensor], float]
"""Gets the gradient at a node's result, and gives the loss."""


@dataclass(frozen=True)
class NoiseSource:
    """Of an error in one node's result."""

    key: Hashable
    node: Node
    effect: Callable[[Mapping[Node, Any], torch.Tensor], Effect]
    """Gets the values of the node's operands, and its result."""


def effect_of(error: torch.Tensor, is_by_row: bool) -> Effect:
    """For a known error. The rows of a text count apart, and an image's pixels together."""

    def effect(gradient: torch.Tensor) -> float:
        moves = (gradient * error).nan_to_num(0, 0, 0)
        moves = moves.sum(-1) if is_by_row or moves.dim() < 2 else moves.flatten(1).sum(1)
        return float(moves.square().sum())

    return effect


def losses(
    method: Method,
    sources: Sequence[NoiseSource],
    calls: Calls,
    vocabularies: set[int],
    progress: Progress,
    enough_rows: int = 2048,
) -> dict[Any, float]:
    """By the sources' keys."""
    probe, rows, made = _Probe(method, sources, vocabularies), 0, 0
    due = list(calls[:_MOST_CALLS])
    for call in counted(progress, "measuring each layer's sensitivity: call", due, _QUICKER):
        made += 1
        rows += probe.run(call)
        heap.trim()
        if rows >= enough_rows:
            break
    found = {key: loss / made for key, loss in probe.losses.items()}
    del probe
    heap.collect()
    return found


class _Probe:
    def __init__(
        self, method: Method, sources: Sequence[NoiseSource], vocabularies: set[int]
    ) -> None:
        self.losses: dict[Hashable, float] = defaultdict(float)
        self._notes = method.notes
        self._sources = defaultdict(list)
        for source in sources:
            self._sources[source.node].append(source)
        self._meanings = {
            outputs.before_picking(each.node_in(method.model)): each.meaning
            for each in outputs.measured(method.model, vocabularies)
        }
        self._evaluator = QuickEvaluator(method.model, self._observe, self._meanings)
        self._generator = torch.Generator().manual_seed(0)
        self._results: dict[Node, torch.Tensor] = {}
        self._waiting: dict[int, Callable[[], None]] = {}

    def run(self, call: list[Any]) -> int:
        """Gives the results' number of rows, and lets go of all that the call kept."""
        with torch.enable_grad():
            self._evaluator.call(call)
        results = {n: r for n, r in self._results.items() if r.requires_grad and r.numel()}
        self._results = {}
        gradients = [self._gradient(r.detach(), self._meanings[n]) for n, r in results.items()]
        try:
            torch.autograd.backward(list(results.values()), gradients)
        except RuntimeError as error:  # An op has no derivative.
            self._notes.append(
                "The layers were ranked by their own errors, and not by their effect on the "
                f"results, since the backward pass failed: {' '.join(str(error).split())[:200]}"
            )
            for stand_in in list(self._waiting.values()):
                stand_in()
        self._waiting = {}
        return sum(result.shape[:-1].numel() for result in results.values())

    def _signs(self, shape: torch.Size) -> torch.Tensor:
        return torch.empty(shape).bernoulli_(0.5, generator=self._generator).mul_(2).sub_(1)

    def _gradient(self, result: torch.Tensor, meaning: Meaning) -> torch.Tensor:
        signs, rows = self._signs(result.shape), result.shape[:-1].numel()
        if meaning is Meaning.PROBABILITIES:
            return (signs / (result.clamp(min=1e-9) * rows).sqrt()).to(result.dtype)
        if meaning not in LOGITS:
            length = result.abs().float().where(result.isfinite(), 0).norm().clamp(min=1e-30)
            return (signs / length).to(result.dtype)
        shares = F.threshold(result.float().softmax(-1), _LEAST_SHARE, 0)
        spread = signs.mul_(shares.sqrt())
        spread -= shares.mul_(spread.sum(-1, True))
        return spread.div_(rows**0.5).to(result.dtype)

    def _observe(self, node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        if self._sources.get(node) and result.numel():
            with torch.no_grad():
                effects = [(s.key, s.effect(values, result.detach())) for s in self._sources[node]]
                shape, length = result.shape, float(result.norm()) + 1e-30
            number = len(self._waiting)

            def add(gradient: torch.Tensor | None) -> None:
                self._waiting[number] = lambda: None
                if gradient is not None:
                    for key, effect in effects:
                        self.losses[key] += effect(gradient.float())
                effects.clear()

            self._waiting[number] = lambda: add(self._signs(shape) / length)
            result = result if result.requires_grad else result.detach().requires_grad_()
            result.register_hook(add)
        if node in self._meanings:
            self._results[node] = result
        return result
