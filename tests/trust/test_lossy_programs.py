"""Each technique, and Winograd, beside operands of every dtype and huge finite values.

XNNCONFIGS_OPERANDS=400 runs the long form.
"""

import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, runner

WIDTH, ROWS, PARTS = 64, 24, 8
DTYPES = [torch.bool, torch.int64, torch.uint8, torch.int32, torch.float16, torch.bfloat16]
DTYPES += [torch.int8, torch.float32]
JOINS = [
    lambda h, k: h * k,
    lambda h, k: h + k,
    lambda h, k: h / (k + 1),
    lambda h, k: torch.cat([h[1:], k.expand_as(h)[:1]]),
    lambda h, k: h.where(k == 0, h * 2),
    lambda h, k: k.float() - h,
]
SEEDS = range(int(os.environ.get("XNNCONFIGS_OPERANDS", 16)) // PARTS)


def operands(seed, shapes):
    """The first seed joins each dtype in each first shape, and later ones draw all three."""
    r = random.Random(seed)
    for dtype in DTYPES:
        join, shape = (r.choice(JOINS), r.choice(shapes)) if seed else (JOINS[0], shapes[0])
        yield join, torch.randint(0, 3, shape).clamp(max=1 if dtype == torch.bool else 2).to(dtype)


def lowered(parts, samples, **options):
    model = Net(lambda m, x: [y for part in m.parts for y in part(x)], parts=nn.ModuleList(parts))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    buffer = xnnconfigs.lower(export(model.requires_grad_(False), samples), partitioner).buffer
    return model, runner(buffer), partitioner.report.fired


def assert_near(got, wanted, share):
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert (ours - theirs).norm() <= share * theirs.norm(), f"output {number}"


def huge_at_some(shape, value):
    return torch.zeros(shape).masked_fill(torch.rand(shape) < 0.2, value)


def stream(join, operand, huge):
    def forward(m, x):
        h = m.first(x)
        h = join(h + m.a(F.rms_norm(h, [WIDTH], m.gain)), m.operand)
        h = h + m.b(F.rms_norm(h, [WIDTH]))
        return m.head(F.rms_norm(h, [WIDTH])), (h + m.ban).softmax(-1)

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("first", "a", "b", "head")}
    gain, ban = torch.rand(WIDTH) + 0.5, huge_at_some(WIDTH, huge)
    return Net(forward, operand=operand, gain=gain, ban=ban, **layers)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotation_smoothing_and_error_feedback(seed):
    drawn = zip(
        operands(seed, [(WIDTH,), (ROWS, 1), (), (ROWS, WIDTH)]),
        itertools.cycle([-1e9, -1e30, -1e5]),
    )
    parts = [stream(*each, huge) for each, huge in drawn]
    loud = torch.ones(WIDTH).index_fill(0, torch.tensor([3]), 300)
    for part in parts:
        part.first.weight.data /= loud
    x, *samples = randn(9, ROWS, WIDTH) * loud
    model, run, fired = lowered(parts, x, quantize="int8", calibration=samples)
    assert fired["rotation"] and fired["gptq"] and fired["outlier_channels"]
    assert_near(run(x), model(x), 0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_half_math(seed):
    def part(join, operand, large):
        def forward(m, x):
            h = join(m.a(x).relu(), m.operand)
            return [m.b(h.clamp(max=large) * 0.001 * m.large * (1000 / large))]

        layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
        return Net(forward, operand=operand, large=torch.full((ROWS, 1), large), **layers)

    drawn = zip(operands(seed, [(WIDTH,), (ROWS, 1), ()]), itertools.cycle([3, 90000, 1e9, 10**12]))
    x = randn(ROWS, WIDTH)
    model, run, fired = lowered([part(*each, n) for each, n in drawn], x, enable=["half_math"])
    assert fired["half_math"]
    assert_near(run(x), model(x), 0.01)


@pytest.mark.parametrize("seed", SEEDS)
def test_static_int8(seed):
    def part(join, operand):
        def forward(m, x):
            y = m.c(join(m.b(m.a(x).relu()), m.operand))
            return y, (y + m.ban).softmax(1)

        layers = {name: nn.Conv2d(8, 8, 3, padding=1) for name in "abc"}
        return Net(forward, operand=operand, ban=huge_at_some((8, 1, 1), -1e9), **layers)

    parts = [part(*each) for each in operands(seed, [(8, 1, 1), (6, 6), ()])]
    x, *samples = randn(9, 2, 8, 6, 6)
    model, run, fired = lowered(parts, x, quantize="int8", calibration=samples)
    assert fired["static_int8"]
    assert_near(run(x), model(x), 0.1)


ENDINGS = [
    lambda y: y.relu().mean((2, 3)),
    lambda y: y[:, :, :10],
    lambda y: F.relu6(y).mean((2, 3)),
    lambda y: y[:, :, 16:].amax((2, 3)),
    lambda y: (y * (torch.arange(32)[:, None] < 11)).sum((2, 3)),
    lambda y: y.tanh(),
    lambda y: F.adaptive_avg_pool2d(F.max_pool2d(y, 2), 1),
    lambda y: F.avg_pool2d(y, 2, 8).mean((2, 3)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_winograd_by_default_shows_no_tile(seed):
    def part(join, operand, ending):
        conv = nn.Conv2d(64, 64, 3, padding=1)
        return Net(lambda m, x: [ending(join(m.conv(x), m.operand))], conv=conv, operand=operand)

    drawn = zip(operands(seed, [(64, 1, 1), (32, 32), ()]), ENDINGS, strict=True)
    x = randn(1, 64, 32, 32)
    plain = part(lambda h, k: h, torch.ones(()), ENDINGS[0])
    model, run, fired = lowered([plain, *(part(*each, ending) for each, ending in drawn)], x)
    assert fired["winograd"]
    for value in (0, 1e7, -1e9, 1e30):
        x[0, 3, 12, 7] = value
        assert_near(run(x), model(x), 2e-5)
