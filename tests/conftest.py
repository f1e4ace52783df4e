import pytest
import torch

from xnnconfigs import Registry, configs, hookimpl
from xnnconfigs.tools.cli import app


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XNNCONFIGS_AUTOLOAD", "0")
    monkeypatch.delenv("XNNCONFIGS_EXPLAIN", raising=False)


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as caught:
            app([str(argument) for argument in arguments])
        return caught.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def stock_max(monkeypatch):
    """A registry in which max.dim goes to stock's config, whose faults some tests need."""
    others = [config for config in configs.xnnconfigs_configs() if config.name != "extreme"]
    monkeypatch.setattr(configs, "xnnconfigs_configs", hookimpl(lambda: others))
    return Registry(autoload=False)
