"""Calls the techniques that are switched on, and holds their answers to the rules."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from xnnconfigs.core.config import Config, TechniqueConfig
from xnnconfigs.core.errors import blamed_on
from xnnconfigs.core.qparams import QParams
from xnnconfigs.quantization import rounding
from xnnconfigs.quantization.basis import Transform
from xnnconfigs.quantization.technique import Activation, Block, implements

STATIC_INT8, HALF_MATH = "static_int8", "half_math"
"""These configs are the switches. Other techniques can only refine what they have switched on."""


def is_among(name: str, configs: Iterable[Config]) -> bool:
    """Whether a built-in config, or a plugin's that overrides it, is among these."""
    return any(
        config.name in (name, f"builtin.{name}")
        and (config.plugin == "builtin" or config.overrides == name)
        for config in configs
    )


class Techniques:
    """One instance of each, for one plan. Later ones have the last word."""

    def __init__(self, configs: Sequence[TechniqueConfig], used: Counter[str]) -> None:
        self._used = used
        self._instances: dict[TechniqueConfig, object] = {}
        for config in configs:
            with blamed_on(str(config), "to start"):
                self._instances[config] = config.body()

    def is_on(self, name: str) -> bool:
        return is_among(name, self._instances)

    def have(self, method: str) -> bool:
        return any(self._with(method))

    def observe(self, activation: Activation, x: torch.Tensor) -> None:
        for config, observe in self._with("observe"):
            with blamed_on(str(config), f"to observe {activation.name}"):
                observe(activation, x)

    def transform(self, activation: Activation) -> Transform:
        for config, transform in self._with("transform"):
            with blamed_on(str(config), f"to transform {activation.name}"):
                if (found := transform(activation)) is not None:
                    _check_transform(found, activation)
                    activation.transform = found
                    self._used[config.name] += 1
        return activation.transform

    def round(self, block: Block) -> tuple[torch.Tensor, torch.Tensor]:
        """The integers, and their scales."""
        for config, method in reversed(list(self._with("round"))):
            with blamed_on(str(config), f"to round {block.name}"):
                if (found := method(block)) is not None:
                    _check_rounding(found[0], found[1], block)
                    self._used[config.name] += 1
                    return found[0], found[1]
        scales = block.scales()
        return rounding.nearest(block.matrix, scales, block.format), scales

    def range(self, activation: Activation) -> QParams | None:
        for config, method in reversed(list(self._with("range"))):
            with blamed_on(str(config), f"to give {activation.name} a range"):
                if (found := method(activation)) is not None:
                    self._used[config.name] += 1
                    return QParams.between(*map(float, found))
        return None

    def fits_half(self, activation: Activation) -> bool:
        for config, method in reversed(list(self._with("fits_half"))):
            with blamed_on(str(config), f"to judge {activation.name}"):
                if (found := method(activation)) is not None:
                    self._used[config.name] += bool(found)
                    return bool(found)
        return False

    def _with(self, method: str) -> Iterator[tuple[TechniqueConfig, Any]]:
        found = self._instances.items()
        return (
            (config, getattr(each, method))
            for config, each in found
            if implements(type(each), method)
        )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_transform(found: Transform, activation: Activation) -> None:
    _require(isinstance(found, Transform), f"it returned {found!r}, not a Transform")
    channels, divisors = activation.channels, found.divisors
    if activation.kind == "stream":
        _require(divisors is None and not found.has_float_channels, "a stream can only be rotated")
    if divisors is not None:
        is_positive = divisors.isfinite().all() and divisors.min() > 0
        fits = divisors.shape == (channels,) and divisors.dtype == torch.float32
        _require(fits and is_positive, f"it needs {channels} positive divisors in float32")
    _require(activation.takes_float_channels or not found.has_float_channels, "it is tied")
    _require(found.across is None or found.blocks is not None, "across needs blocks")
    runs = channels if found.blocks is None else channels / len(found.blocks)
    fits = runs % 1 == 0 and (found.across is None or len(found.across) == runs)
    _require(fits, f"its rotation does not fit {channels} channels")
    for matrix in (m for m in (found.blocks, found.across) if m is not None):
        is_orthogonal = torch.allclose(matrix @ matrix.t(), torch.eye(len(matrix)), atol=1e-5)
        _require(is_orthogonal, "its rotation is not orthogonal")


def _check_rounding(integers: torch.Tensor, scales: torch.Tensor, block: Block) -> None:
    (rows, columns), (least, most) = block.matrix.shape, block.format.limits
    _require(integers.shape == (rows, columns), "its integers have another shape than the matrix")
    is_whole = not integers.is_floating_point() or not integers.frac().any()
    fits = is_whole and least <= integers.min() and integers.max() <= most
    _require(fits, f"its integers must be whole numbers from {least} to {most}")
    groups = block.format.groups(columns)
    fits = scales.shape == (rows, groups) and scales.isfinite().all() and scales.min() > 0
    _require(fits, f"it needs [{rows}, {groups}] positive scales")
