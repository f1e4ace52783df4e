"""Turns the cases that configs declare into a parametrized pytest test."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pytest
import torch

from xnnconfigs.core.case import Case
from xnnconfigs.core.config import Config, Rewrite
from xnnconfigs.core.hooks import hookimpl
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.testing import running, traps


class _UnderTest:
    def __init__(self, configs: list[Config]) -> None:
        self._configs = configs

    @hookimpl
    def xnnconfigs_configs(self) -> list[Config]:
        return self._configs


def cases_of(config: Config) -> list[Case]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return [case for make in config.case_makers for case in make()]


def tests_for(subjects: Iterable[Any]) -> Callable[..., None]:
    configs = [
        config
        for subject in subjects
        for config in ([subject] if isinstance(subject, Config) else subject.xnnconfigs_configs())
    ]
    # Other installed plugins stay out, and a config need not be installed to be tested.
    registry = Registry(autoload=False)
    builtin = {config.body for config in registry.configs}
    registry.register(_UnderTest([c for c in configs if c.body not in builtin]), "under-test")

    parameters = []
    for config in configs:
        cases = cases_of(config)
        if not cases:
            parameters.append(pytest.param(config, None, "", id=f"{config.name}-has-cases"))
        for number, case in enumerate(cases):
            for trap, variant in [("", case), *traps.variants(case)]:
                name = f"{config.name}-{number}-{trap}".rstrip("-")
                parameters.append(pytest.param(config, variant, trap, id=name))

    @pytest.mark.parametrize(("config", "case", "trap"), parameters)
    def test(config: Config, case: Case | None, trap: str) -> None:
        assert case, f"{config.name} declares no cases. Add them with @{config.name}.cases."
        if trap and not traps.applies(case):
            pytest.skip(f"PyTorch does not run or export this case with the {trap} trap")
        options = {"registry": registry, "enable": [config.name], **case.options}
        subject = (
            config if trap != "data-dependent-batch" or not isinstance(config, Rewrite) else None
        )
        for flow in ("transform_and_lower",) if trap else ("transform_and_lower", "lower"):
            running.check(replace(case, options=options), subject, flow, {})

    return test
