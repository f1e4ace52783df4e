import pytest
import torch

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
