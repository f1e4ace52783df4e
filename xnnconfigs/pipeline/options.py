"""The arguments of a lowering, checked and resolved against a registry."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

from xnnconfigs.compat.names import STOCK_OPTIONS
from xnnconfigs.core.config import Rewrite, TechniqueConfig, Upstream, names
from xnnconfigs.core.errors import InputError, unknown, warn
from xnnconfigs.core.sizes import SizeBounds
from xnnconfigs.pipeline.prepare.quantizing import follows_plan
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.quantization.active_techniques import HALF_MATH, is_among
from xnnconfigs.quantization.calibration.samples import Calibration, Samples
from xnnconfigs.quantization.config import QuantizationConfig
from xnnconfigs.quantization.technique import implements
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.registry.selection import Selection


@dataclass(frozen=True)
class Options:
    registry: Registry
    selection: Selection
    settings: RewriteSettings
    enabled: list[str]
    strict: list[str] | bool
    per_op: bool
    split_weights: bool
    verbose: bool

    @classmethod
    def of(
        cls,
        configs: list[type] | None = None,
        config_precisions: ConfigPrecisionType | list[ConfigPrecisionType] | None = None,
        per_op_mode: bool = False,
        verbose: bool = False,
        *,
        registry: Registry | None = None,
        enable: Iterable[str] | None = None,
        disable: Iterable[str] | None = None,
        size_bounds: SizeBounds = None,
        strict: Iterable[str] | bool = False,
        split_weights: bool = True,
        quantize: str | Mapping[str, str] | None = None,
        keep_float: Iterable[str] | None = None,
        calibration: Calibration = None,
        max_size: int | str | None = None,
        max_loss: float | None = None,
        **kwargs: object,
    ) -> "Options":
        """From the partitioner's arguments, which docs/usage.md lists."""
        registry, enabled = registry or Registry(), names(enable)
        pairs = [config.body for config in registry.configs if isinstance(config, Upstream)]
        _check_names(kwargs, [*(configs or ()), *pairs])
        quantization = QuantizationConfig.of(quantize, names(keep_float), max_size, max_loss)
        if configs and not any(issubclass(c, tuple(ALL_PARTITIONER_CONFIGS)) for c in configs):
            warn("configs= replaces all of stock's configs. To add to them, register a plugin.")
        if isinstance(config_precisions, ConfigPrecisionType):
            config_precisions = [config_precisions]
        stock = XnnpackPartitioner(configs, config_precisions, per_op_mode, **kwargs)
        listed = stock.target_partitioner_configs.values()
        selection = Selection(registry, enabled, names(disable), listed, config_precisions, kwargs)
        has_half_math = is_among(HALF_MATH, selection.active(TechniqueConfig))
        return cls(
            registry=registry,
            selection=selection,
            settings=RewriteSettings(
                size_bounds,
                quantization,
                Samples.of(calibration),
                has_half_math,
                frozenset(enabled),
            ),
            enabled=enabled,
            strict=strict if isinstance(strict, bool) else names(strict),
            per_op=per_op_mode,
            split_weights=split_weights,
            verbose=verbose,
        )

    def __post_init__(self) -> None:
        for config in self.selection.configs:
            is_wanted = config.name in self.enabled or (follows_plan(config) and self.is_lossy)
            if is_wanted and not self.selection.is_on(config):
                asked = "quantize" if follows_plan(config) else "enable"
                raise InputError(f"{asked} cannot be met, since {self.selection.why_off(config)}.")
        for config in self.selection.active(TechniqueConfig):
            if config.name in self.enabled and not self.is_lossy:
                raise InputError(f"{config.name} is a way to quantize, so it needs quantize.")

    @property
    def is_lossy(self) -> bool:
        return self.settings.is_lossy

    @property
    def weighs_errors(self) -> bool:
        """Whether a technique rounds by the layers' inputs, which takes many samples."""
        return any(
            implements(config.body, "round") for config in self.selection.active(TechniqueConfig)
        )

    @property
    def needing_rewrites(self) -> list[str]:
        """The given options that only a flow which rewrites can honour."""
        rewrites = {config.name for config in self.selection.active(Rewrite) if not config.default}
        given = {"quantize": self.settings.quantization, "size_bounds": self.settings.size_bounds}
        rewrites |= {config.name for config in self.selection.active(TechniqueConfig)}
        enabled = [f"enable=[{name!r}]" for name in self.enabled if name in rewrites]
        return [name for name, value in given.items() if value] + enabled

    def without(self, configs: Iterable[str]) -> "Options":
        selection = self.selection.without(configs)
        return replace(self, selection=selection, enabled=[], strict=False, verbose=False)

    def with_samples(self, samples: Samples) -> "Options":
        return replace(self, settings=replace(self.settings, samples=samples))


def _check_names(given: Iterable[str], configs: list[type]) -> None:
    """Upstream configs declare no options, so beside a third party's only a slip is caught."""
    known = {*inspect.signature(Options.of).parameters, *STOCK_OPTIONS} - {"kwargs"}
    are_stocks = set(configs) <= set(ALL_PARTITIONER_CONFIGS)
    for name in sorted(set(given) - known):
        if are_stocks or difflib.get_close_matches(name, known, cutoff=0.9):
            raise TypeError(unknown("argument", name, known))
