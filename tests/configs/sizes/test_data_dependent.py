import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, runner
from tests.quantizers import pt2e
from xnnconfigs.testing import Case, check


def selections(*shape):
    x = randn(6, *shape)
    return [(x, torch.arange(6) < n) for n in (6, 3, 0, 1)]


@pytest.mark.parametrize("flow", ["prepared", "to_backend", "lower"])
def test_every_flow(flow):
    first, *more = selections(8)
    net = Net(lambda m, x, keep: (m.a(x[keep]) @ x[~keep].T).relu(), a=nn.Linear(8, 8))
    check(Case(net, first, more=more), flow=flow)


def test_stock_configs_take_bounded_sizes_too():
    first, *more = selections(3, 5, 5)
    net = Net(lambda m, x, keep: m.conv(x[keep]).sigmoid(), conv=nn.Conv2d(3, 4, 3))
    report = check(Case(net, first, more=more), disable=["convolution", "unary"]).report
    assert report.fired["ConvolutionConfig"] == report.fired["SigmoidConfig"] == 1


def test_a_stock_config_that_fails_on_no_rows_stays_outside(stock_max):
    first, *more = selections(3, 4, 4)
    case = Case(lambda x, keep: x[keep].max(1)[0], first, more=more, refused=xnnconfigs.Cause.EMPTY)
    check(case, registry=stock_max)


@pytest.mark.parametrize("scheme", ["static linear", "static convolution", "dynamic linear"])
def test_quantized(scheme):
    layer = nn.Conv2d(32, 4, 3) if "conv" in scheme else nn.Linear(32, 4)
    calls = selections(32, 4, 4) if "conv" in scheme else selections(32)
    net = Net(lambda m, x, keep: m.layer(x[keep]), layer=layer)
    model = pt2e(net, calls[0], is_dynamic="dynamic" in scheme)
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(strict=["linear", "conv2d", "convolution"])
    run = runner(xnnconfigs.lower(torch.export.export(model, calls[0]), partitioner).buffer)
    everything = model(*calls[0])
    for x, keep in calls:
        torch.testing.assert_close(
            run(x, keep)[0], everything[keep], rtol=0, atol=0.03 * everything.abs().max().item()
        )


class Ramp(nn.Module):
    def forward(self, x, n):
        count = n.item()
        return torch.arange(count, dtype=torch.float32)[:, None] * x


def test_a_size_with_no_bound_names_its_symbol_its_line_and_the_cure():
    program = export(Ramp(), randn(4), torch.tensor(3))
    xnnconfigs.lower(program, size_bounds={"u0": 5})  # It must leave no bound behind.
    with pytest.raises(
        xnnconfigs.LoweringError,
        match=r"u0.*test_data_dependent.py:\d+: count = n.item.*torch._check",
    ):
        xnnconfigs.lower(program)


def test_a_mask_with_no_maximum_has_no_bound():
    rows = Dim("rows")
    program = export(
        lambda x, keep: x[keep].sin(), *selections(4)[1], dynamic=({0: rows}, {0: rows})
    )
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert {n.cause for n in partitioner.report.leftovers if "sin" in n.op} == {"unbounded-size"}


def test_a_size_past_its_bound_is_an_error():
    calls = selections(4)
    run = runner(
        xnnconfigs.lower(
            export(lambda x, keep: x[keep].sin(), *calls[1]), size_bounds={"u0": 3}
        ).buffer
    )
    torch.testing.assert_close(run(*calls[1])[0], calls[1][0][:3].sin())
    with pytest.raises(RuntimeError, match="resize"):
        run(*calls[0])


def test_an_unknown_size_name_is_an_error():
    with pytest.raises(ValueError, match=r"'u7'.*u0"):
        xnnconfigs.lower(export(Ramp(), randn(4), torch.tensor(3)), size_bounds={"u7": 5})


def test_a_saved_program_with_a_split_by_sample(tmp_path):
    def step(x, keep):
        return x[keep].sin().split(keep.view(1, -1).sum(1).tolist())[0].view(-1, 2)

    calls = selections(4)
    torch.export.save(export(step, *calls[0]), tmp_path / "model.pt2")
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    edge = to_edge_transform_and_lower(
        torch.export.load(tmp_path / "model.pt2"), partitioner=[partitioner]
    )
    torch.testing.assert_close(runner(edge.to_executorch().buffer)(*calls[1])[0], step(*calls[1]))
