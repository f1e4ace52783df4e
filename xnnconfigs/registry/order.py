"""The order in which configs take their turns, and the clashes that forbid one."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from xnnconfigs.core.config import Config, Phase, Rewrite
from xnnconfigs.core.errors import PluginError

BUILTIN, STOCK = "builtin", "stock"


def ordered(configs: list[Config]) -> tuple[Config, ...]:
    order = _with_overrides(_by_phase(configs))
    _check_names(order)
    _check_ops(order)
    return tuple(_with_before_and_after(order))


def _by_phase(configs: list[Config]) -> list[Config]:
    """A rewrite that names no phase runs after all of them. Ties keep their order."""
    turns = [*Phase, None]
    return sorted(configs, key=lambda config: turns.index(config.phase))


def _with_overrides(configs: list[Config]) -> list[Config]:
    """Puts each overriding config before the one that it names, or in its place."""
    order = [config for config in configs if not config.overrides]
    for config in configs:
        if not config.overrides:
            continue
        other = next((c for c in order if c.name == config.overrides), None)
        if other is None:
            order.append(config)
        elif other.name == config.name:
            order[order.index(other)] = config
        else:
            order.insert(order.index(other), config)
    return order


def _with_before_and_after(order: list[Config]) -> list[Config]:
    """Pulls forward what must come first. The built-in rewrites keep their order."""
    by_name = {config.name: config for config in order}
    earlier: dict[Config, list[Config]] = defaultdict(list)
    for first, second in pairwise(c for c in order if c.plugin == BUILTIN):
        earlier[second].append(first)
    for config in order:
        earlier[config] += [by_name[name] for name in config.after if name in by_name]
        for name in config.before:
            if name in by_name:
                earlier[by_name[name]].append(config)

    try:
        possible = list(TopologicalSorter(earlier).static_order())
    except CycleError as error:
        culprits = ", ".join(repr(c.name) for c in error.args[1][1:] if c.before or c.after)
        raise PluginError(f"No order meets the before= and after= of {culprits}.") from None
    pulled = {config: turn for turn, config in enumerate(order)}
    for config in reversed(possible):
        for other in earlier[config]:
            pulled[other] = min(pulled[other], pulled[config])
    return sorted(possible, key=pulled.__getitem__)


def _check_names(order: list[Config]) -> None:
    named: dict[str, Config] = {}
    for config in order:
        other = named.setdefault(config.name, config)
        if other is not config:
            raise PluginError(_clash(other, config, f"the config name {config.name!r}"))


def _check_ops(order: list[Config]) -> None:
    claimed: dict[object, Config] = {}
    for config in order:
        # Built-ins are exempt, so that a new one never breaks an existing plugin.
        if isinstance(config, Rewrite) or config.plugin == BUILTIN:
            continue
        for op in config.ops:
            other = claimed.get(op)
            if other and other.plugin != config.plugin and other.overrides != config.name:
                raise PluginError(_clash(other, config, str(op)))
            claimed[op] = config


def _clash(first: Config, second: Config, subject: str) -> str:
    return (
        f"Plugins {first.plugin!r} and {second.plugin!r} both claim {subject}. "
        f"Switch one off, or declare {second.name!r} with overrides={first.name!r}."
    )
