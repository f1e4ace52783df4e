"""A fixture and a marker for the tests of the package and of the plugins."""

import functools
import gc
import typing

import pytest
import torch
import torch._export.utils
import torch._ops


@pytest.fixture(autouse=True, scope="session")
def _spare_torch_its_repeated_work():
    """Makes small lowerings twice as fast."""
    torch.set_num_threads(1)  # Tests run side by side.
    gc.freeze()  # Each collection would walk all of torch's modules.
    gc.set_threshold(100_000)
    utils = torch._export.utils
    with pytest.MonkeyPatch.context() as patch:
        # Each lowering looks up every operator 129 times, and builds one annotation 50,000 times.
        listed = functools.cache(utils._materialize_cpp_cia_ops)
        patch.setattr(utils, "_materialize_cpp_cia_ops", listed)
        patch.setattr(torch._ops, "Callable", typing.Callable)
        yield
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.endswith("-data-dependent-batch]"):  # Symbolic sizes are slow to trace.
            item.add_marker(pytest.mark.slow)
