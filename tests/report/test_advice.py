"""The report speaks of what the model called, and of what to do next."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export
from xnnconfigs.report import origins, text
from xnnconfigs.report.page import page


def report_on(program, **options):
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    manager = xnnconfigs.lower(program, partitioner)
    assert partitioner.report.footprint.file_bytes == len(manager.buffer)
    return partitioner.report


def test_the_first_lines_name_the_op_and_its_plugin():
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 3), nn.LogSigmoid())]
    report = report_on(export(nn.Sequential(*layers), randn(1, 4, 16, 16)))
    lines = str(report).splitlines()
    assert "log_sigmoid x3 (as " in lines[1] and "cutting the delegate 3 times" in lines[1]
    assert "xnnconfigs-activations" in lines[4]
    assert {node["called"] for s in report.to_dict()["methods"][0] for node in s["leftovers"]} == {
        "log_sigmoid"
    }
    assert "µs" in page("a", [report]) and __file__ not in page("a", [report])


@pytest.mark.parametrize("plugin", origins.PLUGINS)
def test_the_plugins_that_it_names_take_those_ops(plugin):
    configs = importlib.import_module(f"xnnconfigs_{plugin}").xnnconfigs_configs()
    names = {str(op).split(".")[1].strip("_") for config in configs for op in config.ops}
    names |= {c.body.target_name.split(".")[0] for c in configs if c.kind == "upstream"}
    names |= {c.name.partition(".")[2] for c in configs if c.kind == "rewrite" and not c.ops}
    assert names == set(origins.PLUGINS[plugin])


def test_a_refused_reshape_answers_for_the_moves_around_it():
    def merged(x):
        rows = x.sin().flatten(0, 1).view(x.shape[1], x.shape[0], -1)
        return rows.permute(2, 0, 1).reshape(x.shape).cos()

    sizes = ({0: Dim.DYNAMIC(max=8), 1: Dim.DYNAMIC(max=9)},)
    first, *_ = text.groups(report_on(export(merged, randn(5, 7, 64), dynamic=sizes)))
    assert first.culprits[0].cause is xnnconfigs.Cause.DYNAMIC_SHAPE
    assert "cutting the delegate" in first.title
    assert any("permute" in node.op for node in first.nodes)


def test_finite_where_is_suggested_only_where_it_would_help():
    def filled(x, mask):
        return x.sin().masked_fill(mask, 0).cos()

    x, mask = randn(4, 8), randn(8) > 0
    assert 'enable=["finite_where"]' in str(report_on(export(filled, x, mask)))
    assert 'finite_where"]' not in str(report_on(export(filled, x.double(), mask)))


def test_it_names_what_takes_most_of_the_file_and_of_memory():
    def step(m, ids):
        m.seen.add_(1)
        return F.relu(m.wide(m.narrow(m.table(ids)))) + m.seen[0]

    parts = {"table": nn.Embedding(1000, 8), "narrow": nn.Linear(8, 64), "wide": nn.Linear(64, 512)}
    net = Net(step, **parts, seen=torch.zeros(99, 512))
    footprint = report_on(export(net, torch.arange(3))).footprint
    assert [part.name for part in footprint.in_file[:3]] == ["wide", "table", "narrow"]
    assert footprint.in_file[1].bytes == 32_000
    assert any(part.name == "buffer seen" for part in footprint.in_memory[:2])
    assert footprint.planned_bytes > 99 * 512 * 4


@pytest.mark.parametrize(
    ("function", "plugin"),
    [
        (torch.linalg.inv, "linalg"),
        (lambda x: x.scatter_reduce(0, x.long() * 0, x, "amax"), "scatter"),
    ],
)
def test_an_op_without_a_kernel_is_an_error_that_names_its_plugin(function, plugin):
    with pytest.raises(xnnconfigs.LoweringError, match=f"Install the plugin xnnconfigs-{plugin}"):
        xnnconfigs.lower(export(function, torch.eye(3)))
