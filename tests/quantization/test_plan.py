"""Calibration, outliers, bits by layer, and the check that can fail."""

from collections import OrderedDict

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn, randn
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import xnnconfigs
from tests.helpers import Net, export, runner
from xnnconfigs import ExtendedXnnpackPartitioner
from xnnconfigs.errors import CheckError, InputError, LoweringWarning


def mlp():
    layers = {"norm": nn.LayerNorm(128), "up": nn.Linear(128, 256), "act": nn.GELU()}
    return nn.Sequential(OrderedDict(layers, down=nn.Linear(256, 128))).eval()


def with_outliers():
    model = mlp()
    model.norm.weight.data[[3, 70]] *= 2000
    model.up.weight.data[:, [3, 70]] /= 2000
    return model


def samples(count=8):
    mixing = randn(16, 128)  # Real activations are correlated, which error feedback needs.
    return [(randn(32, 16) @ mixing + 0.3 * randn(32, 128),) for _ in range(count)]


def lowered(model, x, **options):
    partitioner = ExtendedXnnpackPartitioner(**options)
    return xnnconfigs.lower(
        torch.export.export(model, (x,)), partitioner
    ).buffer, partitioner.report


def error_of(buffer, model, x):
    return float((runner(buffer)(x)[0] - model(x)).norm() / model(x).norm())


def formats(report):
    return {weight.name: weight.format for weight in report.weights}


@pytest.mark.parametrize(("name", "most"), [("int8", 0.02), ("int4", 0.15)])
def test_outlier_channels_do_no_harm(name, most):
    model, (*calls, (x,)) = with_outliers(), samples()
    buffer, report = lowered(model, x, quantize=name, calibration=calls)
    assert error_of(buffer, model, x) < most and report.fired["outlier_channels"]


def test_without_the_remedy_the_check_fails_and_names_the_layer():
    calls = samples()
    options = {
        "quantize": "int8",
        "calibration": calls,
        "disable": ["outlier_channels", "rotation"],
    }
    with pytest.raises(
        CheckError, match=r"come from up \(.*leave outlier_channels and rotation on"
    ):
        lowered(with_outliers(), *calls[0], **options)
    assert lowered(with_outliers(), *calls[0], max_loss=10, **options)[0]


@pytest.mark.parametrize("prepares", [False, True])
def test_calibration_works_in_every_flow_that_rewrites(prepares):
    model, (*calls, (x,)) = with_outliers(), samples()
    program = torch.export.export(model, (x,))
    partitioner = ExtendedXnnpackPartitioner(quantize="int8", calibration=calls)
    if prepares:
        edge = to_edge(partitioner.prepare(program)).to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert error_of(edge.to_executorch().buffer, model, x) < 0.02


def test_a_stateful_program_is_calibrated_in_call_order():
    def step(m, x):
        y = m.layer(m.last + x)  # Its outliers appear from the second call on.
        m.last.copy_(x * m.gains)
        return y

    gains, layer = torch.ones(128).index_fill(0, torch.tensor([5]), 3000), nn.Linear(128, 64)
    layer.weight.data[:, 5] /= 3000
    net, calls = Net(step, layer=layer, last=torch.zeros(32, 128), gains=gains), samples()
    assert lowered(net, *calls[0], quantize="int8", calibration=calls)[1].fired["outlier_channels"]
    assert not net.last.any()


def test_gptq_lowers_the_error_and_gives_the_same_bytes_twice():
    model, (*calls, (x,)) = mlp(), samples(24)
    plain, first, second = (
        lowered(model, x, quantize="int4g32", calibration=calls, **switch)[0]
        for switch in ({"disable": ["gptq"]}, {}, {"enable": ["gptq"]})
    )
    assert first == second and len(first) == len(plain)
    assert error_of(first, model, x) < 0.8 * error_of(plain, model, x)


def test_bits_go_by_layer_and_a_name_must_match():
    _, report = lowered(mlp(), randn(2, 128), quantize={"*": "int4", "d*n": "int8"})
    assert formats(report) == {"up": "int4", "down": "int8"}
    with pytest.raises(InputError, match="Did you mean 'down'"):
        lowered(mlp(), randn(2, 128), quantize={"*": "int4", "dwn": "int8"})


def test_max_size_spends_its_rest_on_the_layer_that_gains_most():
    def both(m, x):
        return m.quiet(x) * 0.01 + m.loud(x)

    net, calls = Net(both, quiet=nn.Linear(128, 1024), loud=nn.Linear(128, 1024)), samples()
    buffer, report = lowered(net, *calls[0], calibration=calls, max_size="260kB")
    assert len(buffer) <= 260_000 and formats(report) == {"quiet": "int4", "loud": "int8"}
    with pytest.raises(InputError, match="the weights alone take"):
        lowered(net, *calls[0], max_size="100kB")


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Conv2d(64, 64, 3), (1, 64, 5, 5)),
        (nn.ConvTranspose1d(128, 64, 4), (1, 128, 5)),
        (nn.GRUCell(128, 128), (2, 128)),
        (nn.LSTM(128, 128), (70, 1, 128)),
    ],
)
def test_every_large_weight_shrinks(model, shape):
    x, weights = randn(shape), sum(weight.nbytes for weight in model.parameters())
    buffer, _ = lowered(model, x, quantize="int8")
    wanted = model(x)[0] if isinstance(model, nn.LSTM) else model(x)
    assert len(buffer) < 0.35 * weights
    assert (runner(buffer)(x)[0] - wanted).norm() < 0.03 * wanted.norm()


def test_a_dft_matrix_stays_float_and_the_report_says_why():
    turns = torch.outer(torch.arange(128.0), torch.arange(128.0)) * (2 * torch.pi / 128)
    net = Net(lambda m, x: m.layer(x @ m.dft), dft=turns.cos(), layer=nn.Linear(128, 64))
    _, report = lowered(net, randn(2, 128), quantize="int8")
    assert "which rounding would ruin" in str(report) and formats(report)["layer"] == "int8"


def test_a_plan_that_cannot_be_met_is_an_error():
    with pytest.raises(InputError, match="quantized_linear"):
        lowered(mlp(), randn(2, 128), quantize="int8", disable=["quantized_linear"])
    partitioner = ExtendedXnnpackPartitioner(quantize="int8")
    partitioner.prepare(export(torch.sin, randn(2)))
    with pytest.raises(InputError, match="prepare"):
        to_edge(torch.export.export(mlp(), (randn(2, 128),))).to_backend(partitioner)


def test_float8_weights_are_right_and_their_size_is_no_surprise():
    model, x = nn.Sequential(nn.Linear(64, 64)), randn(3, 64)
    quantize_(model, Float8WeightOnlyConfig())
    with pytest.warns(LoweringWarning, match="1 such weight.* stored in float32"):
        manager = xnnconfigs.lower(torch.export.export(model, (x,)))
    torch.testing.assert_close(runner(manager.buffer)(x)[0], model(x))


def test_the_quiet_part_of_a_sound_survives_its_front_end():
    model = nn.Conv1d(64, 64, 3, stride=2, bias=False)
    x = torch.cat([randn(1, 64, 50) * 1000, randn(1, 64, 50)], -1)
    buffer, _ = lowered(model, x, quantize="int8")
    got, wanted = runner(buffer)(x)[0][..., 30:], model(x)[..., 30:]
    assert (got - wanted).norm() < 0.01 * wanted.norm() and len(buffer) < 0.6 * model.weight.nbytes
