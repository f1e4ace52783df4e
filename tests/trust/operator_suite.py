"""ExecuTorch's operator suite through our partitioner: python -m tests.trust.operator_suite

A test that fails with ours is run again with stock, and counts only if it passes there.
Further arguments go to pytest, such as `-k conv` or `-n 2`. With `--int8`, models are quantized.
"""

import os
import sys
from importlib import util
from pathlib import Path

import pytest

_QUANTIZED = "XNNCONFIGS_SUITE_INT8"


def pytest_collection_modifyitems(items):
    wanted = "xnnpack_static_int8_per_channel" if os.environ.get(_QUANTIZED) else "xnnpack"
    items[:] = [item for item in items if str(item.callspec.params["test_runner"]) == wanted]


def _with_ours(flow):
    from dataclasses import replace

    from executorch.backends.xnnpack.test.tester import Tester, ToEdgeTransformAndLower

    from xnnconfigs import ExtendedXnnpackPartitioner

    class Ours(Tester):
        def to_edge_transform_and_lower(self, stage=None, **options):
            stage = ToEdgeTransformAndLower([ExtendedXnnpackPartitioner()])
            return super().to_edge_transform_and_lower(stage, **options)

    return replace(flow, tester_factory=Ours)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    runner = item.funcargs["test_runner"]
    stock, runner._flow = runner._flow, _with_ours(runner._flow)
    try:
        return (yield)
    except (Exception, pytest.skip.Exception) as with_ours:
        runner._flow = stock
        try:
            item.runtest()
        except (Exception, pytest.skip.Exception) as with_stock:
            pytest.skip(f"it does not pass with stock either: {str(with_stock)[:100]}")
        raise AssertionError("it passes with stock, and not with ours") from with_ours


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--int8"]
    os.environ[_QUANTIZED] = "1" * ("--int8" in sys.argv)
    suite = Path(util.find_spec("executorch.backends.test.suite").origin).parent
    options = [
        "-q",
        "-W",
        "ignore",
        "-c",
        os.devnull,
        "--rootdir",
        str(suite),
        "-p",
        "no:cacheprovider",
    ]
    sys.exit(pytest.main([str(suite / "operators"), *options, "-p", __spec__.name, *arguments]))
