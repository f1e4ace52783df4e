"""Finds plugins, checks them, and lists their configs in a fixed order."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module, metadata

import pluggy
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS

from xnnconfigs.core import hooks
from xnnconfigs.core.config import Config, names, typed_copy, upstream_pair
from xnnconfigs.core.errors import InputError, PluginError, blamed_on, unknown
from xnnconfigs.core.version import VERSION
from xnnconfigs.registry.order import BUILTIN, STOCK, ordered
from xnnconfigs.registry.targets import resolved


@dataclass(frozen=True)
class Plugin:
    """A registered plugin. One that was passed as an object has no distribution."""

    name: str
    distribution: str | None
    version: str | None
    configs: tuple[Config, ...]


class _StockConfigs:
    @hooks.hookimpl
    def xnnconfigs_configs(self) -> list[Config]:
        return [upstream_pair(config, None) for config in ALL_PARTITIONER_CONFIGS]


class Registry:
    """The built-in configs, stock's, installed plugins by name, then `plugins` as given.

    `disable` names installed plugins to skip, as does XNNCONFIGS_DISABLE_PLUGINS, with commas.
    `autoload=False` skips all of them, as does XNNCONFIGS_AUTOLOAD=0.
    """

    def __init__(
        self,
        plugins: Iterable[object] = (),
        *,
        autoload: bool | None = None,
        disable: Iterable[str] = (),
    ) -> None:
        self._manager = pluggy.PluginManager("xnnconfigs")
        self._manager.add_hookspecs(hooks)
        self._plugins: list[Plugin] = []
        self._add(import_module("xnnconfigs.builtin"), BUILTIN, "xnnconfigs", VERSION)
        self._add(_StockConfigs(), STOCK, "executorch", metadata.version("executorch"))
        for entry in _installed(autoload, names(disable)):
            advice = f"to import (XNNCONFIGS_DISABLE_PLUGINS={entry.name} skips it)"
            with blamed_on(f"Plugin {entry.name!r}", advice):
                module = entry.load()
            source = (entry.dist.name, entry.dist.version) if entry.dist else (None, None)
            self._add(module, entry.name, *source)
        for plugin in plugins:
            self.register(plugin)

    def register(self, plugin: object, name: str | None = None) -> None:
        """Adds a module or object that implements the hooks. A rejected one leaves no trace."""
        if not self._manager.is_registered(plugin):
            name = name or getattr(plugin, "__name__", type(plugin).__name__)
            self._add(plugin, str(name), None, getattr(plugin, "__version__", None))

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        """Each plugin in the order of its turn."""
        return tuple(self._plugins)

    @property
    def configs(self) -> tuple[Config, ...]:
        """Each config in the order of its turn."""
        return ordered([config for plugin in self._plugins for config in plugin.configs])

    def tasks(self) -> dict[str, list[object]]:
        """What each plugin offers to `export`."""
        found = {}
        for name in (plugin.name for plugin in self._plugins):
            hook = self._hook_of(self._manager.get_plugin(name), "xnnconfigs_tasks")
            with blamed_on(f"Plugin {name!r}", "to list its tasks"):
                found[name] = [task for offered in hook() for task in offered]
        return found

    def _add(
        self, plugin: object, name: str, distribution: str | None, version: str | None
    ) -> None:
        if self._manager.has_plugin(name):
            raise PluginError(f"Two plugins are named {name!r}. Pass another name to register().")
        try:
            with blamed_on(f"Plugin {name!r}", "to register"):
                self._manager.register(plugin, name)
                self._manager.check_pending()
                configs = tuple(_adopted(config, name) for config in self._offered_by(plugin))
            known = [_with_names_ceded(earlier, configs) for earlier in self._plugins]
            ordered([*(c for earlier in known for c in earlier.configs), *configs])
        except PluginError:
            if self._manager.has_plugin(name):
                self._manager.unregister(name=name)
            raise
        self._plugins = [*known, Plugin(name, distribution, version, configs)]

    def _offered_by(self, plugin: object) -> list[object]:
        hook = self._hook_of(plugin, "xnnconfigs_configs")
        if not (hook.get_hookimpls() or self._hook_of(plugin, "xnnconfigs_tasks").get_hookimpls()):
            raise TypeError(
                "it has no xnnconfigs_configs() or xnnconfigs_tasks() marked with "
                "@xnnconfigs.hookimpl"
            )
        return [config for offered in hook() for config in offered]

    def _hook_of(self, plugin: object, name: str) -> pluggy.HookCaller:
        return self._manager.subset_hook_caller(name, self._manager.get_plugins() - {plugin})


def _with_names_ceded(plugin: Plugin, offered: Iterable[Config]) -> Plugin:
    """A plugin's name comes first, so a built-in that has it too becomes `builtin.NAME`."""
    wanted = {config.name for config in offered if config.overrides != config.name}
    if plugin.name != BUILTIN or wanted.isdisjoint(config.name for config in plugin.configs):
        return plugin

    def renamed(name: str) -> str:
        return f"{BUILTIN}.{name}" if name in wanted else name

    configs = (
        replace(config, name=renamed(config.name), requires=tuple(map(renamed, config.requires)))
        for config in plugin.configs
    )
    return replace(plugin, configs=tuple(configs))


def _installed(autoload: bool | None, disable: Iterable[str]) -> list[metadata.EntryPoint]:
    if autoload is None:
        autoload = os.environ.get("XNNCONFIGS_AUTOLOAD", "").lower() not in ("0", "false", "no")
    entries = sorted(metadata.entry_points(group="xnnconfigs"), key=lambda entry: entry.name)
    aliases = {e: {e.name, e.dist.name if e.dist else e.name} for e in entries}
    known, skipped = set().union(*aliases.values()), set(disable)
    if misspelled := skipped - known:
        raise InputError(unknown("plugin", min(misspelled), known))
    skipped |= {n.strip() for n in os.environ.get("XNNCONFIGS_DISABLE_PLUGINS", "").split(",")}
    return [e for e in entries if autoload and not aliases[e] & skipped]


def _adopted(config: object, plugin: str) -> Config:
    if not isinstance(config, Config):
        raise TypeError(
            f"{config!r} is not a config. Use lowering, rewrite, policy or upstream_pair."
        )
    config = typed_copy(config)
    config.plugin = plugin
    with blamed_on(str(config), "to name its ops"):
        config.ops = resolved(config)
    return config
