import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, runner
from xnnconfigs.configs.winograd import tiles
from xnnconfigs.hub.task import reading_pixels
from xnnconfigs.testing import Case, check

X = randn(1, 64, 32, 32)


def roomy(function, **parts):
    """Other weights let the file grow."""
    other = nn.Linear(64, 4096)
    return Net(lambda m, x: (function(m, x), m.other(x[:, :, 0, 0].float())), other=other, **parts)


def conv(**settings):
    return nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | settings)


def fired(model, x=X, **more):
    case = Case(model, x, delegates=None, may_stay=None, options={"enable": ["winograd"]}, **more)
    return check(case).report.fired["winograd"]


@pytest.mark.parametrize("tile", [tiles.SMALL, tiles.LARGE])
def test_a_tile_correlates(tile):
    x, w = randn(tile.points).double(), randn(3).double()
    got = tile.interpolated((tile.input_matrix @ x) * (tile.filter_matrix @ w))
    torch.testing.assert_close(torch.stack(got), F.conv1d(x[None], w[None, None])[0])


@pytest.mark.parametrize("height", [29, 31])
def test_sides_that_are_no_multiple_of_the_tile(height):
    assert fired(roomy(lambda m, x: m.a(x).relu(), a=conv(padding=0)), randn(1, 64, height, 40))


def test_a_second_reader_gets_the_result_before_the_clamp():
    assert fired(roomy(lambda m, x: ((y := m.a(x)).relu(), y), a=conv()))


@pytest.mark.parametrize(
    "settings",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 2}, {"kernel_size": (3, 1)}],
    ids=str,
)
def test_another_geometry_stays_plain(settings):
    assert not fired(roomy(lambda m, x: m.a(x), a=conv(**settings)))


def test_what_would_not_pay_stays_plain():
    once = roomy(lambda m, x: m.a(x), a=conv())
    assert not fired(once, randn(1, 64, 1, 1))
    assert not fired(once, dynamic={2: Dim("height", min=2, max=40)})
    assert not fired(roomy(lambda m, x: m.a(m.a(x)), a=conv()))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(enable=["winograd"])
    partitioner.prepare(export(conv().half(), X.half()))
    assert not partitioner.report.fired["winograd"]


def test_an_infinite_weight_stays_plain_and_a_nan_stays_in_its_tile():
    model = roomy(lambda m, x: m.a(x), a=conv())
    x = X.index_fill(2, torch.tensor([5]), torch.nan)
    got = runner(xnnconfigs.lower(export(model, X), enable=["winograd"]).buffer)(x)[0]
    assert got[:, :, 4:7].isnan().all() and got[:, :, 8:].isfinite().all()
    model.a.weight.data[0, 0, 1, 1] = torch.inf
    assert not fired(model)


def test_the_file_grows_by_at_most_a_quarter_and_the_best_layers_come_first():
    model = Net(
        lambda m, x: m.b(F.max_pool2d(m.a(x), 2)).mean((2, 3)),
        a=conv(),
        b=nn.Sequential(*[conv() for _ in range(4)]),
    )
    program = export(model, randn(1, 64, 64, 64))
    ours, plain = (xnnconfigs.lower(program, disable=off).buffer for off in ([], ["winograd"]))
    assert 1.15 * len(plain) < len(ours) <= 1.25 * len(plain)
    assert len(xnnconfigs.lower(program, enable=["winograd"]).buffer) > 1.9 * len(plain)


def report_by_default(function, x=X, **parts):
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    partitioner.prepare(export(roomy(function, a=conv(), **parts), x))
    return partitioner.report


FRAME = torch.randint(256, X.shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda m, x: m.a((x / 255 - 0.5).relu()), FRAME),
        (lambda m, x: F.silu(m.a(x)).mean((2, 3)), X),
        (lambda m, x: F.linear(m.a(x)[:, :1].flatten(1), torch.ones(2, 1024)), X),
    ],
)
def test_it_is_a_default_on_bytes_and_before_a_global_pooling(function, x):
    assert report_by_default(function, x).fired["winograd"]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda m, x: m.a(x), X),
        (lambda m, x: m.a(x.tanh()), X),  # It keeps a NaN.
        (lambda m, x: m.a(x.float().exp()), FRAME),
        (lambda m, x: m.a(1 / x.float()), FRAME),
        (lambda m, x: m.a(x.float().masked_fill(x == 0, -1e9)), FRAME),
        (lambda m, x: m.a(x).mean(3), X),
        (lambda m, x: ((y := m.a(x)).mean((2, 3)), y), X),
    ],
)
def test_elsewhere_the_report_says_how_to_switch_it_on(function, x):
    report = report_by_default(function, x)
    assert not report.fired["winograd"]
    assert any('enable=["winograd"]' in miss.advice for miss in report.near_misses)


def test_a_task_vouches_for_its_pixels():
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    partitioner.prepare(reading_pixels(export(roomy(lambda m, x: m.a(x), a=conv()), X)))
    assert partitioner.report.fired["winograd"]
