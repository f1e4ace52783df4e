"""A rotated stream keeps the meaning of all that the caller sees."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, runner

WIDTH = 64
FORMS = {
    "plain": lambda m, x: m.head(m.last(block(m, x))),
    "the stream is returned": lambda m, x: block(m, x),
    "a second reader": lambda m, x: m.head(m.last(y := block(m, x))) + y.relu(),
    "a slice of the channels": lambda m, x: block(m, x)[:, :5],
    "a gate by channel": lambda m, x: m.head(m.last(block(m, x) * m.last.weight)),
    "a layer norm": lambda m, x: m.head(F.layer_norm(block(m, x), (WIDTH,))),
    "a number is added": lambda m, x: m.head(m.last(block(m, x) + 1)),
    "state": lambda m, x: m.head(m.last(m.total.add_(block(m, x)))) * 0 + m.total,
}


def block(m, x):
    return x + m.down(F.silu(m.up(m.norm(x))))


def parts():
    norms = {name: nn.RMSNorm(WIDTH) for name in ("norm", "last")}
    for norm in norms.values():
        norm.weight.data = torch.rand(WIDTH) + 0.5
        norm.weight.data[7] = 0
    return norms | {name: nn.Linear(WIDTH, WIDTH) for name in ("up", "down", "head")}


def assert_near(got, wanted):
    assert (got - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("form", FORMS)
def test_a_reader_that_a_rotation_would_change_gets_the_old_basis(form):
    model = Net(FORMS[form], **parts(), total=torch.zeros(32, WIDTH))
    (x,), *calls = [(randn(32, WIDTH),) for _ in range(9)]
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8", calibration=calls)
    run = runner(xnnconfigs.lower(export(model, x), partitioner).buffer)
    assert_near(run(x)[0], model(x))
    assert form != "plain" or all(weight.rotated for weight in partitioner.report.weights)


def test_methods_that_share_a_tied_table_agree_on_its_basis():
    shared = parts() | {"table": nn.Embedding(300, WIDTH)}
    models = {
        "forward": Net(
            lambda m, ids: F.linear(m.last(block(m, m.table(ids))), m.table.weight), **shared
        ),
        "lookup": Net(lambda m, ids: m.table(ids), **shared),
    }
    (ids,), *calls = [(torch.randint(300, (32,)),) for _ in range(9)]
    programs = {name: export(model, ids) for name, model in models.items()}
    run = runner(xnnconfigs.lower(programs, quantize="int8", calibration={"forward": calls}).buffer)
    for name, model in models.items():
        assert_near(run(ids, name=name)[0], model(ids))


def test_half_math_keeps_float32_outside_and_where_a_tensor_would_overflow():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    model[2].weight.data *= 1e6
    (x,), *calls = [(randn(32, WIDTH),) for _ in range(9)]
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(enable=["half_math"], calibration=calls)
    (got,) = runner(xnnconfigs.lower(export(model, x), partitioner).buffer)(x)
    assert got.dtype == torch.float32 and partitioner.report.fired["half_math"]
    assert_near(got, model(x))


@pytest.mark.parametrize("sizes", [torch.logspace(-6, 0, 64), (torch.arange(64) < 4) + 1e-5])
def test_channels_that_the_samples_leave_quiet_may_wake_up(sizes):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    x, *samples = torch.randn(9, 16, 64)
    options = {"quantize": "int8", "calibration": [each * sizes for each in samples]}
    (got,) = runner(xnnconfigs.lower(export(model, x), **options).buffer)(x)
    assert (got - model(x)).norm() < 0.1 * model(x).norm()
