"""The configs that one partitioner has switched on."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import (
    ConfigPrecisionType,
    XNNPartitionerConfig,
)
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.config import Config, Lowering, Upstream, upstream_pair
from xnnconfigs.core.errors import InputError, blamed_on, unknown, warn
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.registry.order import BUILTIN, STOCK
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.registry.targets import resolved, target_name

aten = torch.ops.aten
K = TypeVar("K", bound=Config)
_WEIGHTED = (aten.linear.default, aten.addmm.default, aten.mm.default)


class Selection:
    def __init__(
        self,
        registry: Registry,
        enable: list[str],
        disable: list[str],
        listed: Iterable[XNNPartitionerConfig],
        precisions: list[ConfigPrecisionType] | None,
        options: Mapping[str, object],
    ) -> None:
        """`listed` holds the instances that stock's constructor made of its `configs`."""
        given = {type(instance): instance for instance in listed}
        registered = {config.body for config in registry.configs}
        self.configs = [_given(kind) for kind in given if kind not in registered]
        self.configs += registry.configs
        self.precisions = precisions or list(ConfigPrecisionType)
        self._weights_stay_outside = options.get("force_non_static_weights_for_f32_linear")
        self._by_name = {config.name: config for config in self.configs}
        self._check_names(enable, disable)
        self._off = self._with_dependents(self._reasons_to_be_off(enable, disable, given))
        self.plugin_ops = {
            op
            for config in (*self.active(Lowering), *self.active(Upstream))
            if config.plugin not in (BUILTIN, STOCK)
            for op in config.ops
        }
        """The ops that a plugin lowers. It comes before the built-ins there."""

        self.instances: dict[Config, XNNPartitionerConfig] = {}
        self._candidates: dict[str, list[Config]] = defaultdict(list)
        for config in self.configs:
            if isinstance(config, Upstream):
                self._candidates[config.body.target_name].append(config)
                instance = given.get(config.body) or _made(config, precisions, options)
                self.instances[config] = instance
            elif isinstance(config, Lowering):
                for op in config.ops:
                    self._candidates[op.__name__].append(config)

    def is_on(self, config: Config) -> bool:
        return config.name not in self._off

    def why_off(self, config: Config) -> str:
        return f"config {config.name} is switched off: {self._off[config.name]}"

    def without(self, names: Iterable[str]) -> "Selection":
        """A copy in which these are off too."""
        other = copy.copy(self)
        other._off = self._with_dependents(dict.fromkeys(names, "it is in disable=") | self._off)  # noqa: SLF001
        return other

    def active(self, kind: type[K]) -> list[K]:
        return [c for c in self.configs if isinstance(c, kind) and self.is_on(c)]

    def candidates(self, node: Node) -> list[Config]:
        """The configs for a node's op, switched on or not, in the order of their turns."""
        found = self._candidates.get(target_name(node), [])
        if fx.is_opaque(node):
            found = [config for config in found if isinstance(config, Lowering)]
        if self._weights_stay_outside and fx.op(node) in _WEIGHTED:
            return [config for config in found if config.plugin != BUILTIN]
        found = [c for c in found if not c.ops or fx.op(node) in c.ops]
        if fx.op(node) not in self.plugin_ops:
            return found
        return sorted(found, key=lambda config: config.plugin in (BUILTIN, STOCK))

    def kept_whole(self) -> list[OpOverload]:
        """The ops that upstream configs want to see before they are decomposed."""
        originals = (self.instances[c].get_original_aten() for c in self.active(Upstream))
        return [op for op in originals if op]

    def switched_off(self, config: Config, node: Node) -> Refusal | None:
        culprit = config
        if config.plugin == BUILTIN and self.is_on(config):
            # To switch off stock's config for an op is to ask that the op stay outside.
            culprit = next((c for c in self.candidates(node) if c.plugin == STOCK), config)
        if self.is_on(culprit):
            return None
        reason = self.why_off(culprit)
        advice = ""
        if not culprit.default:
            summary = " ".join(culprit.doc.split("\n\n")[0].split())
            advice = f'Pass enable=["{culprit.name}"] if this suits the model: {summary}'
        return Refusal(reason, Cause.SWITCHED_OFF, advice)

    def _check_names(self, enable: list[str], disable: list[str]) -> None:
        for name in (*enable, *disable):
            if name not in self._by_name:
                raise InputError(unknown("config", name, self._by_name))
            if name in enable and name in disable:
                raise InputError(f"Config {name!r} is both enabled and disabled.")
        # These may name a config of a plugin that is not installed, so they are no error.
        for config in self.configs:
            references = {
                "requires": config.requires,
                "overrides": [config.overrides] if config.overrides else [],
                "before": config.before,
                "after": config.after,
            }
            for argument, names in references.items():
                for name in sorted(set(names) - set(self._by_name)):
                    warn(f"{config}, in {argument}=: {unknown('config', name, self._by_name)}")

    def _reasons_to_be_off(
        self, enable: list[str], disable: list[str], listed: Iterable[type]
    ) -> dict[str, str]:
        off = dict.fromkeys(disable, "it is in disable=")
        for config in self.configs:
            if not config.default and config.name not in enable:
                off.setdefault(config.name, "it is off unless named in enable=")
            if config.plugin == STOCK and config.body not in listed:
                off.setdefault(config.name, "configs= leaves it out")
        return off

    def _with_dependents(self, off: dict[str, str]) -> dict[str, str]:
        while True:
            needy = {
                config.name: f"it needs {needed!r}, which is off" + _because(off.get(needed))
                for config in self.configs
                for needed in config.requires
                if config.name not in off and (needed in off or needed not in self._by_name)
            }
            if not needy:
                return off
            off |= needy


def _because(reason: str | None) -> str:
    return f" ({reason})" if reason else ""


def _given(kind: type) -> Config:
    config = upstream_pair(kind, None)
    config.plugin = "configs="
    if not issubclass(kind, tuple(ALL_PARTITIONER_CONFIGS)):
        with blamed_on(str(config), "to name its ops"):
            config.ops = resolved(config)
    return config


def _made(
    config: Config, precisions: list[ConfigPrecisionType] | None, options: Mapping[str, object]
) -> XNNPartitionerConfig:
    with blamed_on(str(config), "to start"):
        instance = config.body(**options)
        instance.set_enabled_precision_types(precisions)
    return instance
