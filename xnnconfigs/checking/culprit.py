"""Finds the config behind a fault, by switching configs off."""

from collections.abc import Callable

from xnnconfigs.core.config import Config, Lowering, Policy, Rewrite, Technique, Upstream
from xnnconfigs.lowering.job import Job
from xnnconfigs.lowering.prepare.quantizing import follows_plan
from xnnconfigs.registry.order import BUILTIN, STOCK

_KINDS = (Lowering, Upstream, Rewrite, Policy, Technique)


def culprit_of(job: Job, cures: Callable[[list[str]], bool]) -> str | None:
    """Bisects the configs that fired. Plugins come first, and what others build on comes last."""
    configs = job.options.selection.configs
    needed = _needed_to_quantize(configs) if job.options.request.recipe else set()
    fired = [c for c in configs if job.report.fired[c.name] and c.name not in needed]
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


def _needed_to_quantize(configs: list[Config]) -> set[str]:
    by_name = {config.name: config for config in configs}
    needed = [c.name for c in configs if follows_plan(c)]
    for name in needed:
        needed += by_name[name].requires if name in by_name else ()
    return set(needed)
