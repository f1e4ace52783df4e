"""The configs that one partitioner has switched on."""

from collections.abc import Iterable, Mapping
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.config import Config, upstream_pair
from xnnconfigs.errors import InputError, blamed_on, unknown
from xnnconfigs.partition.upstream import target_name
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.registry import BUILTIN, STOCK, Registry
from xnnconfigs.targets import resolved

_WEIGHTED = ("linear", "addmm", "mm")


def names(given: Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


class Selection:
    def __init__(
        self,
        registry: Registry,
        enable: list[str],
        disable: list[str],
        listed: Iterable[Any],
        precisions: list[Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        """`listed` holds the instances that stock's constructor made of its `configs`."""
        instances = {type(instance): instance for instance in listed}
        self.configs = [*registry.configs]
        known = {config.body for config in self.configs}
        self.configs[:0] = [_given(kind) for kind in instances if kind not in known]
        self.precisions = precisions or list(ConfigPrecisionType)
        self._weights_stay_outside = options.get("force_non_static_weights_for_f32_linear")

        by_name = {config.name: config for config in self.configs}
        for name in (*enable, *disable):
            if name not in by_name:
                raise InputError(unknown("config", name, by_name))
            if name in enable and name in disable:
                raise InputError(f"Config {name!r} is both enabled and disabled.")
        self._off = dict.fromkeys(disable, "it is in disable=")
        for config in self.configs:
            if not config.default and config.name not in enable:
                self._off.setdefault(config.name, "it is off unless named in enable=")
            if config.plugin == STOCK and config.body not in instances:
                self._off.setdefault(config.name, "configs= leaves it out")
        while needy := [
            (config.name, needed)
            for config in self.configs
            for needed in config.requires
            if self.is_on(config) and (needed in self._off or needed not in by_name)
        ]:
            self._off |= {name: f"it needs {needed!r}, which is off" for name, needed in needy}

        self.instances: dict[Config, Any] = {}
        self._candidates: dict[str, list[Config]] = {}
        for config in self.configs:
            if config.kind == "upstream":
                self._candidates.setdefault(config.body.target_name, []).append(config)
                self.instances[config] = instances.get(config.body) or _made(
                    config, precisions, options
                )
            for op in config.ops if config.kind == "lowering" else ():
                self._candidates.setdefault(op.__name__, []).append(config)

    def is_on(self, config: Config) -> bool:
        return config.name not in self._off

    def active(self, kind: str) -> list[Config]:
        return [config for config in self.configs if config.kind == kind and self.is_on(config)]

    def candidates(self, node: Node) -> list[Config]:
        """The configs for a node's op, switched on or not, in the order of their turns."""
        found = self._candidates.get(target_name(node), [])
        if fx.is_twin(node):
            found = [config for config in found if config.kind == "lowering"]
        if self._weights_stay_outside and fx.base_name(node) in _WEIGHTED:
            return [config for config in found if config.plugin != BUILTIN]
        return [c for c in found if not c.ops or fx.op(node) in c.ops]

    def switched_off(self, config: Config, node: Node) -> Refusal | None:
        culprit = config
        if config.plugin == BUILTIN and self.is_on(config):
            # To switch off stock's config for an op is to ask that the op stay outside.
            culprit = next((c for c in self.candidates(node) if c.plugin == STOCK), config)
        if self.is_on(culprit):
            return None
        reason = f"config {culprit.name} is switched off: {self._off[culprit.name]}"
        return Refusal(reason, Cause.SWITCHED_OFF)


def _given(kind: type) -> Config:
    config = upstream_pair(kind, None)
    config.plugin = "configs="
    if not issubclass(kind, tuple(ALL_PARTITIONER_CONFIGS)):
        with blamed_on(str(config), "to name its ops"):
            config.ops = resolved(config)
    return config


def _made(config: Config, precisions: list[Any] | None, options: Mapping[str, Any]) -> Any:
    with blamed_on(str(config), "to start"):
        instance = config.body(**options)
        instance.set_enabled_precision_types(precisions)
    return instance
