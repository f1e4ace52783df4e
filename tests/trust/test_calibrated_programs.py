"""Smoothing and rotation change a tensor's basis, which each of its readers must undo.

XNNCONFIGS_CALIBRATED=200 runs the long form.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, runner

WIDTH = 64
SOURCES = [
    lambda m, x: x * m.gain,
    lambda m, x: F.rms_norm(x, [WIDTH], m.gain),
    lambda m, x: F.layer_norm(x, [WIDTH], m.gain, m.gain / 8),
    lambda m, x: (h := x + m.c(x)) * torch.rsqrt(h.square().mean(-1, True) + 1e-6) * m.gain,
]
READERS = [
    lambda m, y, x: m.a(y),
    lambda m, y, x: x + m.b(m.a(y).tanh()),
    lambda m, y, x: torch.addmm(y, y, m.a.weight.T),
    lambda m, y, x: m.a(y) + y / 12,
    lambda m, y, x: m.a(y) * m.gain,
    lambda m, y, x: F.linear(m.a(y), y) / 50,
    lambda m, y, x: m.a(y) + m.a(x),
    lambda m, y, x: m.a(y[:1]) + m.a(y.flip(1) / 12),
]


def random_part(r):
    source, reader = r.choice(SOURCES), r.choice(READERS)
    gain = torch.ones(WIDTH).index_fill(0, torch.arange(0, WIDTH, r.choice([3, 20])), 12.0)
    layers = {name: nn.Linear(WIDTH, WIDTH, bias=r.random() < 0.5) for name in "abc"}
    layers["a"].weight.data /= gain
    gain[1] = r.choice([1.0, 0.0, -0.0, 1e-30, -3.0])
    return Net(lambda m, x: reader(m, source(m, x), x), gain=gain, **layers)


@pytest.mark.parametrize("seed", range(int(os.environ.get("XNNCONFIGS_CALIBRATED", 16)) // 8))
def test_each_output_stays_near_the_float_model(seed):
    r = random.Random(seed)
    parts = nn.ModuleList(random_part(r) for _ in range(8))
    model = Net(lambda m, x: [part(x) for part in m.parts], parts=parts).requires_grad_(False)
    x, *samples = randn(9, 24, WIDTH)
    manager = xnnconfigs.lower(export(model, x), quantize="int8", calibration=samples)
    assert manager.executorch_program.execution_plan[0].delegates
    for got, wanted in zip(runner(manager.buffer)(x), model(x), strict=True):
        assert (got - wanted).norm() < 0.1 * wanted.norm()  # A wrong basis gives about 1.
