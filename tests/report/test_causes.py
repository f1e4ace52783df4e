"""For each kind of cause, a model in which it is the true one."""

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.config import SigmoidConfig
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export
from xnnconfigs import Cause, ExtendedXnnpackPartitioner
from xnnconfigs.tools.stock import explain_stock

ROWS = ({0: Dim("rows", max=9)},)
PROGRAMS = {
    Cause.DTYPE: ("add", lambda: export(lambda x: x + x, torch.arange(4))),
    Cause.MIXED_DTYPES: ("maximum", lambda: export(torch.maximum, randn(4), randn(4).half())),
    Cause.RANK: ("relu", lambda: export(torch.relu, randn([2] * 7))),
    Cause.EMPTY: ("mean", lambda: export(lambda x: x.mean((2, 3), True), randn(1, 2, 0, 4))),
    Cause.UNBOUNDED_SIZE: (
        "sin",
        lambda: export(lambda n: torch.ones(n.item()).cumsum(0).sin(), torch.tensor(3)),
    ),
    Cause.SYMBOLIC_ARGUMENT: (
        "clamp",
        lambda: export(lambda x: x.clamp(max=x.shape[0]), randn(3), dynamic=ROWS),
    ),
    Cause.DYNAMIC_SHAPE: (
        "slice",
        lambda: export(lambda x: x.sin()[:-1], randn(5, 2), dynamic=({0: Dim("n", min=3, max=9)},)),
    ),
    Cause.ARGUMENT: ("pow", lambda: export(lambda x: x**0.3, randn(4))),
    Cause.NO_CONFIG: ("cumsum", lambda: export(lambda x: x.cumsum(0), randn(4))),
}


def ours(program, **options):
    partitioner = ExtendedXnnpackPartitioner(**options)
    to_edge_transform_and_lower(
        program, partitioner=[partitioner], compile_config=EdgeCompileConfig(False)
    )
    return partitioner.report


def leftover(report, op):
    return next(node for node in report.leftovers if f".{op}" in node.op)


@pytest.mark.parametrize(
    ("cause", "stock"),  # Our lowering takes the mixed dtypes that stock's config refuses.
    [(c, stock) for c in PROGRAMS for stock in (False, True) if stock or c != Cause.MIXED_DTYPES],
)
def test_the_cause_is_the_true_one(cause, stock):
    op, build = PROGRAMS[cause]
    report = explain_stock(build())[0] if stock else ours(build())
    assert leftover(report, op).cause is cause
    assert all(node.reason and node.advice for node in report.leftovers)


def test_a_switched_off_config():
    node = leftover(
        ours(export(nn.LayerNorm(4), randn(2, 4)), disable=["layer_norm"]), "native_layer_norm"
    )
    assert (node.cause, node.config) == (Cause.SWITCHED_OFF, "layer_norm")


def test_an_unknown_cause_is_called_so():
    class Silent(SigmoidConfig):
        def check_constraints(self, node, ep):
            return False

    node = leftover(ours(export(torch.sigmoid, randn(4)), configs=[Silent]), "sigmoid")
    assert (node.cause, node.config) == (Cause.UNKNOWN, "Silent")


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, keep):
        rows = x[keep]
        return self.layer(rows)


def test_stock_is_stopped_by_the_size_and_not_the_dtype():
    program = torch.export.export(Selecting(), (randn(6, 4), randn(6) > 0))
    node = leftover(explain_stock(program)[0], "addmm")
    assert node.cause is Cause.DATA_DEPENDENT_SIZE
    assert "u0" in node.reason and "rows = x[keep]" in node.reason
    assert (node.module, node.config) == ("layer", "AddmmConfig")
    assert "float32[u0, 4]" in node.inputs
    assert "test_causes.py" in node.source


def test_the_parts_of_a_refused_op_name_it():
    program = export(lambda x: F.scaled_dot_product_attention(x, x, x), randn(1, 2, 4, 8).double())
    assert "part of aten.scaled_dot_product_attention" in leftover(ours(program), "bmm").reason


def test_many_layers_fit_on_one_screen_with_the_costliest_first():
    def step(x):
        for _ in range(30):
            x = x.cumsum(0) + x[:1, :1] ** 0.3
        return x

    lines = str(ours(export(step, randn(64, 64)))).splitlines()
    assert len(lines) < 24
    assert "cumsum x30" in lines[1]


def test_the_environment_asks_for_the_report(monkeypatch, capsys, tmp_path):
    program = PROGRAMS[Cause.NO_CONFIG][1]()
    for target in ("1", tmp_path / "a report ü.txt", tmp_path / "missing" / "report.txt"):
        monkeypatch.setenv("XNNCONFIGS_EXPLAIN", str(target))
        ours(program)
    assert capsys.readouterr().err.count("no config handles this op") == 2
    assert "cumsum" in (tmp_path / "a report ü.txt").read_text()


def test_strict():
    program = export(
        Net(
            lambda m, x: m.head(m.body(x).double()),
            body=nn.Linear(4, 4),
            head=nn.Linear(4, 4).double(),
        ),
        randn(2, 4),
    )
    assert ours(program, strict=["body", "conv2d"]).delegates == 1
    for named in (["head"], ["linear"], ["he*"], ["Linear"], True):
        with pytest.raises(xnnconfigs.StrictError, match="float64"):
            ours(program, strict=named)
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        ours(program, strict=["haed"])


def test_a_frame_s_resize_gets_advice_that_delegates_it():
    frame, partitioner = torch.ones(1, 3, 16, 16, dtype=torch.uint8), ExtendedXnnpackPartitioner()
    xnnconfigs.lower(
        export(lambda x: F.interpolate(x, 5, mode="bilinear").float(), frame), partitioner
    )
    (leftover,) = partitioner.report.leftovers
    assert "on their way to float32" in leftover.advice
    advised = export(lambda x: F.interpolate(x.float(), 5, mode="bilinear"), frame)
    xnnconfigs.lower(advised, partitioner)
    assert not partitioner.report.leftovers
