import sys

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, registry
from xnnconfigs.analysis.inputs import flat

aten = torch.ops.aten


def test_it_tries_the_example_the_users_inputs_and_the_range_ends():
    net = Net(lambda m, x: x.sin() * m.count.add_(1), count=torch.ones(1))
    program = export(net, randn(3, 4), dynamic=({0: Dim("rows", min=2, max=9)},))
    result = xnnconfigs.verify(program, [randn(5, 4)])
    assert result
    assert [check.label.split(", ")[-1] for check in result.checks] == [
        "example inputs",
        "your inputs 1",
        "2",
        "9",
        "further call 1",
        "further call 2",
    ]
    assert program.state_dict["count"] == 1


def test_it_finds_the_config_at_fault():
    wrong = xnnconfigs.lowering(aten.tan.default, name="wrong")(lambda b, x: b.sin(x))
    right = xnnconfigs.lowering(aten.sinh.default, name="right")(
        lambda b, x: (b.exp(x) - b.exp(-x)) / 2
    )
    program = export(Net(lambda m, x: m.a(x).sinh().tan(), a=nn.Linear(4, 4)), randn(3, 4) / 2)
    result = xnnconfigs.verify(program, registry=registry(right, wrong))
    assert not result
    assert (result.checks[0].status, result.culprit) == ("mismatch", "wrong")


def test_a_native_crash_is_reported(monkeypatch, tmp_path):
    crashing = tmp_path / "python"
    crashing.write_text("#!/bin/sh\nkill -SEGV $$\n")
    crashing.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crashing))
    result = xnnconfigs.verify(export(torch.sin, randn(4)))
    assert not result
    assert (result.checks[0].status, result.culprit) == ("crash", None)
    assert "SIGSEGV" in str(result)


def test_a_nested_dict_is_read_by_its_keys():
    program = export(lambda d: d["a"] - d["b"]["c"], {"a": randn(3), "b": {"c": randn(3)}})
    a, c = randn(3), randn(3)
    assert list(map(id, flat(program, ({"b": {"c": c}, "a": a},)))) == [id(a), id(c)]
    with pytest.raises(ValueError, match=r"takes .* like"):
        flat(program, ({"b": {"x": c}, "a": a},))
