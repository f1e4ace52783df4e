"""A lowering does not depend on the caller's process, and does not change it."""

import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, registry, runner


def convolutions():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)), randn(1, 4, 8, 8)


@pytest.fixture
def restored_dtype():
    yield
    torch.set_default_dtype(torch.float32)


def test_autocast_and_the_default_dtype_change_no_byte(restored_dtype):
    model, x = convolutions()
    program, options = export(model, x), {"quantize": "int8", "calibration": [x, x * 2]}
    wanted = xnnconfigs.lower(program, **options).buffer
    torch.set_default_dtype(torch.float64)
    with torch.autocast("cpu"):
        assert xnnconfigs.lower(program, **options).buffer == wanted
        assert torch.is_autocast_enabled("cpu") and torch.get_default_dtype() == torch.float64


def test_a_program_keeps_the_default_dtype_that_it_was_exported_with(restored_dtype):
    def function(ids):
        return torch.ones(3) * 2**-40 + 1, ids / 3

    torch.set_default_dtype(torch.float64)
    ids = torch.arange(3)
    got = runner(xnnconfigs.lower(export(function, ids)).buffer)(ids)
    torch.testing.assert_close(got, list(function(ids)))


def test_the_generator_stays_where_it_was():
    calls = [randn(16, 64) for _ in range(4)]
    program = export(
        Net(lambda m, x: m.a(x + torch.randn_like(x) / 99), a=nn.Linear(64, 64)), calls[0]
    )
    before = torch.get_rng_state()
    xnnconfigs.lower(program, quantize="int8", calibration=calls)
    assert before.equal(torch.get_rng_state())


class AllowsHalf:
    def fits_half(self, activation):
        return True


class GivesRanges:
    def range(self, activation):
        return -6.0, 6.0


@pytest.mark.parametrize("kind", [AllowsHalf, GivesRanges])
def test_a_techniques_methods_switch_nothing_on(kind):
    model, x = convolutions()
    options = {"quantize": "int8", "calibration": [x], "disable": ["static_int8"]}
    options = options if kind is GivesRanges else {}
    program, mine = export(model, x), registry(xnnconfigs.technique(name="mine")(kind))
    plain = xnnconfigs.lower(program, **options).buffer
    assert xnnconfigs.lower(program, registry=mine, **options).buffer == plain


def test_a_saved_program_with_derived_sizes(tmp_path):
    halves = {2: 2 * Dim("h", min=2, max=8)}
    program = export(lambda x: F.max_pool2d(x, 2) * 2, randn(1, 2, 8, 4), dynamic=(halves,))
    torch.export.save(program, tmp_path / "m.pt2")
    run, x = (
        runner(xnnconfigs.lower(torch.export.load(tmp_path / "m.pt2")).buffer),
        randn(1, 2, 14, 4),
    )
    torch.testing.assert_close(run(x)[0], F.max_pool2d(x, 2) * 2)


def test_a_method_without_inputs():
    model = Net(
        lambda m: m.count.add_(1) * 2 + (m.count - 3).clamp(min=0), count=torch.zeros(1).long()
    )
    assert runner(xnnconfigs.lower(export(model)).buffer)()[0].item() == 2


@pytest.mark.slow
def test_termination_leaves_no_partial_file(tmp_path):
    torch.export.save(export(nn.Linear(8, 8), randn(2, 8)), tmp_path / "m.pt2")
    (folder := tmp_path / "out").mkdir()
    command = [
        sys.executable,
        "-m",
        "xnnconfigs",
        "lower",
        tmp_path / "m.pt2",
        "-o",
        folder / "m.pte",
    ]
    child = subprocess.Popen(command)
    while child.poll() is None and not any(path.is_file() for path in folder.rglob("*")):
        time.sleep(0.01)
    child.send_signal(signal.SIGTERM)
    child.wait()
    assert {path.name for path in folder.iterdir()} <= {"m.pte"}
