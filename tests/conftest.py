import functools

import pytest
import torch
import torch._export.utils


@pytest.fixture(autouse=True, scope="session")
def _list_operators_once():
    """torch looks up every operator anew, 129 times in each lowering: a third of a small test."""
    utils = torch._export.utils
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops)
        )
        yield


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Tests run side by side.
    monkeypatch.setenv("XNNCONFIGS_AUTOLOAD", "0")
    monkeypatch.delenv("XNNCONFIGS_EXPLAIN", raising=False)
