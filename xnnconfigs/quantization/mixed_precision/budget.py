"""Spends a budget of bytes on the formats that gain most for them."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from rich.filesize import decimal
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.core.errors import InputError
from xnnconfigs.quantization.formats import Format
from xnnconfigs.quantization.model import Kind, Layer, Weight
from xnnconfigs.quantization.plan import Choice
from xnnconfigs.quantization.plan_builder import PlanBuilder

# The program's own share of a file, fitted to decoders, encoders and CNNs.
_FILE_BYTES, _NODE_BYTES, _CACHE_HEAD_BYTES = 3000, 450, 5000
_SPARE = 0.005
"""The share of `max_size` that is not spent, since a file that is too large is lowered again."""
# The bytes that a weight's time counts for, where its kernel takes twice as long. Who asks for a
# file that is larger than the default is after accuracy.
_TIME_PRICE, _TIME_PRICE_FOR_ACCURACY = 0.8, 0.02
_SHARE_OF_ONE_ROW = 0.2
Losses = Mapping[Weight, Mapping[Format, float]]


@dataclass(frozen=True)
class Budget:
    max_size: int | None
    shares_tied_weights: bool
    reserved_bytes: int = 0
    """Set aside beyond the estimate, after a file has come out too large."""

    def require_fit(self, builder: PlanBuilder) -> None:
        """Asked before the long work. It counts only the weights, so all that fits passes."""
        least = sum(self._bytes(w, c, _smallest(c)) for w, c in builder.choices.items())
        if self.max_size and least > self.max_size:
            raise InputError(
                f"max_size is {decimal(self.max_size)}, and with these settings the weights alone "
                f"take {decimal(least)}."
            )

    def spend(self, builder: PlanBuilder, losses: Losses) -> None:
        """By default it is what the weights take in their present formats: groups of 32."""
        usual = self._file_bytes(builder)
        for weight in losses:
            builder.choose(weight, format=_smallest(builder.choices[weight]))
        least = self._file_bytes(builder)
        most = int(self.max_size * (1 - _SPARE)) - self.reserved_bytes if self.max_size else usual
        price, left = _TIME_PRICE if most <= usual else _TIME_PRICE_FOR_ACCURACY, most - least
        weights = list(losses)
        offers = [(-float("inf"), number, -1) for number in range(len(weights))]
        while offers:  # Each weight's best step waits there.
            _, number, step = heapq.heappop(offers)
            weight = weights[number]
            if step >= 0:
                wider = builder.choices[weight].alternatives[step]
                if (more := self._growth(builder, weight, wider)) <= left:
                    builder.choose(weight, format=wider)
                    left -= more
            gains = self._gains(builder, weight, losses[weight], left, price)
            if gains:
                best = max(gains, key=gains.__getitem__)
                heapq.heappush(offers, (-gains[best], number, best))
        builder.estimated_bytes = most - left
        builder.upgraded_bytes = builder.estimated_bytes - least

    def _gains(
        self,
        builder: PlanBuilder,
        weight: Weight,
        losses: Mapping[Format, float],
        left: int,
        price: float,
    ) -> dict[int, float]:
        """By byte, for each of its alternatives that loses less and fits."""
        choice, gains = builder.choices[weight], {}
        assert choice.format
        work = weight.matrix.numel() * max(map(_share_of_rows, weight.layers))
        for index, wider in enumerate(choice.alternatives):
            more, gain = self._growth(builder, weight, wider), losses[choice.format] - losses[wider]
            if gain > 0 and more <= left:
                slower = max(wider.cost - choice.format.cost, 0)
                gains[index] = gain / max(more + price * slower * work, 1)
        return gains

    def _growth(self, builder: PlanBuilder, weight: Weight, wider: Format) -> int:
        choice = builder.choices[weight]
        return self._bytes(weight, choice, wider) - self._bytes(weight, choice, choice.format)

    def _file_bytes(self, builder: PlanBuilder) -> int:
        size = _FILE_BYTES + sum(self._bytes(w, c, c.format) for w, c in builder.choices.items())
        for method in builder.methods:
            model, counted = method.model, {layer.source for layer in builder.layers_of(method)}
            for node, data in model.stored.items():
                if not isinstance(data, torch.Tensor) or node in counted:
                    continue
                is_state = node in model.updated.values()
                if is_state and data.dim() == 4:
                    size += _CACHE_HEAD_BYTES * data.shape[0] * min(data.shape[1:3])
                if not is_state or data.any():
                    size += data.nbytes
            size += _NODE_BYTES * len(model.graph.nodes)
        return size

    def _bytes(self, weight: Weight, choice: Choice, format: Format | None) -> int:
        rows, columns = weight.matrix.shape
        size = format.size(rows, columns) if format else weight.matrix.nbytes
        if weight.is_tied:
            is_shared = self.shares_tied_weights and size > 2**17  # Small parts are not.
            if format and format.is_integer and is_shared:
                size += 4 * rows
            elif format or not is_shared:
                size *= 2
        return size + len(choice.before.float_channels) * (4 * rows + columns)


NO_BUDGET = Budget(None, shares_tied_weights=False)


def _smallest(choice: Choice) -> Format | None:
    return choice.alternatives[0] if choice.alternatives else choice.format


def _share_of_rows(layer: Layer) -> float:
    """A lookup has no kernel to be slow, and a decoder's head reads one row of a prompt."""
    if layer.kind is Kind.EMBEDDING:
        return 0
    results = (result for result in layer.method.model.results if isinstance(result, Node))
    picked = (outputs.before_picking(r) for r in results if r is not layer.node and fx.dtype(r))
    return _SHARE_OF_ONE_ROW if layer.node in picked else 1
