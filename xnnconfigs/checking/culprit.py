"""Finds the config behind a fault, by switching configs off."""

from collections import Counter
from collections.abc import Callable, Collection

from xnnconfigs.core.config import Config, Lowering, Policy, Rewrite, TechniqueConfig, Upstream
from xnnconfigs.registry.order import BUILTIN, STOCK

_KINDS = (Lowering, Upstream, Rewrite, Policy, TechniqueConfig)


def culprit_of(
    configs: list[Config],
    counts: Counter[str],
    needed: Collection[str],
    cures: Callable[[list[str]], bool],
) -> str | None:
    """Bisects the configs that fired. Plugins come first, and what others build on comes last.

    Those that are `needed`, and what they require, stay on.
    """
    needed = _with_requirements(configs, needed)
    fired = [c for c in configs if counts[c.name] and c.name not in needed]
    fired.sort(key=lambda c: (c.plugin in (BUILTIN, STOCK), _KINDS.index(type(c))))
    suspects = [config.name for config in fired]
    low, high = 0, 1
    while not cures(suspects[:high]):  # Few are off at first, as the fallback kernels are slow.
        if high >= len(suspects):
            return None
        low, high = high, min(2 * high, len(suspects))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if cures(suspects[:middle]) else (middle, high)
    if not suspects:
        return None
    culprit = suspects[high - 1]
    # Switching it off has switched off those that need it too, and one of them may be enough.
    while deeper := [c.name for c in fired if culprit in c.requires and cures([c.name])]:
        culprit = deeper[0]
    return culprit


def _with_requirements(configs: list[Config], names: Collection[str]) -> set[str]:
    by_name = {config.name: config for config in configs}
    needed = list(names)
    for name in needed:
        needed += by_name[name].requires if name in by_name else ()
    return set(needed)
