"""Runs the samples through the float model, and gathers what each layer's input is like."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch.fx import Node

from xnnconfigs.analysis.evaluation import Evaluator
from xnnconfigs.core.errors import InputError
from xnnconfigs.quantization.plan import Layer, Method

_KEPT_ROWS, _KEPT_PEAKS = 96, 8


class Gatherer(Protocol):
    def add(self, x: torch.Tensor) -> None: ...


def _finite_rows(x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).float()
    return rows[rows.square().sum(-1).isfinite()]


class Statistics:
    """Of the rows that go into some linears."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.rows = torch.empty(0, width, dtype=torch.bfloat16)
        """A few of them: the same share of each call, and those with the largest peaks."""
        self._extremes = self._ordinary = self.rows
        self._square_sums = torch.zeros(width, dtype=torch.float64)
        self._stride = 1

    def add(self, x: torch.Tensor) -> None:
        rows = _finite_rows(x)
        picked = rows[-self.count % self._stride :: self._stride]
        self.count += len(rows)
        self._square_sums += rows.square().sum(0)
        self._ordinary = torch.cat([self._ordinary, picked.bfloat16()])
        while len(self._ordinary) > _KEPT_ROWS:
            self._ordinary, self._stride = self._ordinary[::2].clone(), 2 * self._stride
        self._extremes = _peakiest(torch.cat([self._extremes, _peakiest(rows).bfloat16()]))
        self.rows = torch.cat([self._ordinary, self._extremes])

    @property
    def mean_squares(self) -> torch.Tensor:
        return (self._square_sums / max(self.count, 1)).float()


def _peakiest(rows: torch.Tensor) -> torch.Tensor:
    return rows[rows.abs().amax(-1).topk(min(_KEPT_PEAKS, len(rows))).indices]


class Hessian:
    """The sum of `x.T @ x` over the rows that go into some linears, as they will be scaled."""

    def __init__(self, width: int, factors: torch.Tensor | None) -> None:
        self.sum = torch.zeros(width, width)
        self._factors = factors

    def add(self, x: torch.Tensor) -> None:
        rows = _finite_rows(x) if self._factors is None else _finite_rows(x) * self._factors
        self.sum.addmm_(rows.t(), rows)


def gather_inputs(gatherers: Mapping[Layer, Gatherer], progress: Callable[[str], object]) -> None:
    """Shows each gatherer the inputs of its layers. An input of several counts once."""
    watched: dict[Method, dict[str, Layer]] = defaultdict(dict)
    for layer in {(each.method, each.x): each for each in gatherers}.values():
        watched[layer.method][layer.node.name] = layer
    for method, layers in watched.items():

        def observe(
            node: Node, values: Mapping[Node, Any], result: Any, layers: Any = layers
        ) -> Any:
            if layer := layers.get(node.name):
                gatherers[layer].add(input_of(layer, node, values))
            return result

        with torch.no_grad():
            for _ in calls_of(method, Evaluator(method.float_model, observe), progress):
                pass


def input_of(layer: Layer, copy: Node, values: Mapping[Node, Any]) -> torch.Tensor:
    """The layer's input, while the copy of its node in a snapshot runs."""
    return next(values[n] for n in copy.all_input_nodes if n.name == layer.x.name)


def calls_of(
    method: Method, evaluator: Evaluator, progress: Callable[[str], object]
) -> Iterable[list[Any]]:
    for number, call in enumerate(method.calls, 1):
        progress(f"calibrating: call {number} of {len(method.calls)}")
        try:
            yield evaluator.call(call)
        except (RuntimeError, IndexError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(
                f"eager PyTorch rejects calibration sample {number}: {reason}"
            ) from error
