import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XNNCONFIGS_AUTOLOAD", "0")
    monkeypatch.delenv("XNNCONFIGS_EXPLAIN", raising=False)
