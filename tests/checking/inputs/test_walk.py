"""The walk finds a fault that begins at a boundary, from the first example alone."""

import stat

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import xnnconfigs
from tests.helpers import Net, export, registry
from xnnconfigs.configs.kv_cache import slice_pushdown
from xnnconfigs.pipeline.partition import tags
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.host import Host
from xnnconfigs.tools import arguments

aten = torch.ops.aten


def decoder(capacity):
    def step(m, x, at):
        m.cache.index_copy_(0, at, x)
        return m.cache.sum(0) + at.float().tan().clamp(-1, 1)

    return export(Net(step, cache=torch.zeros(capacity, 4)), randn(1, 4), tensor([0]))


def wrong_at(position):
    @xnnconfigs.rewrite(aten.tan.default, name="faulty")
    def faulty(graph, node):
        graph.declare_threshold(position)
        (x,) = node.args
        there = graph.call(aten.eq.Scalar, x, position)
        return graph.call(aten.masked_fill.Scalar, graph.call(aten.tan.default, x), there, 0)

    return registry(faulty)


def test_it_steps_over_a_threshold_that_a_plugin_declares():
    assert xnnconfigs.verify(decoder(5000))
    result = xnnconfigs.verify(decoder(5000), registry=wrong_at(3217))
    assert not result and result.culprit == "faulty"


def test_it_finds_an_assignment_that_is_cut_along_with_the_cache(monkeypatch):
    class Anything(tuple):
        def __contains__(self, index):
            return True

    def attend(m, x, at):
        m.keys[:, :, at] = x
        gaps = at[:, None] - torch.arange(64)
        bias = -0.1 * gaps.float()
        bias[:, 0] = 3.0
        mask = bias.masked_fill((gaps < 0) | (gaps >= 16), -torch.inf)
        return F.scaled_dot_product_attention(x, m.keys, m.keys, mask)

    monkeypatch.setattr(
        slice_pushdown.Span, "kept", property(lambda _: Anything(), lambda *_: None)
    )
    program = export(Net(attend, keys=torch.zeros(1, 1, 64, 4)), randn(1, 1, 1, 4), tensor([0]))
    assert xnnconfigs.verify(program).culprit == "kv_cache"


def test_it_drives_a_data_dependent_size_to_its_bound(monkeypatch):
    def model(x, at):
        n = at[0].item()
        torch._check(n >= 0), torch._check(n < 62)
        mask = torch.zeros(1, 64)
        mask[:, n + 1 :] = -torch.inf
        return (x + mask).softmax(-1)

    monkeypatch.setattr(tags, "shrinks_with", lambda size, symbol: False)
    assert not xnnconfigs.verify(export(model, randn(2, 64), tensor([3])))


def test_the_command_writes_no_wrong_file_unless_told_to(cli, tmp_path, monkeypatch):
    torch.export.save(decoder(64), tmp_path / "a.pt2")
    (output := tmp_path / "a.pte").write_text("earlier")
    output.chmod(0o640)
    monkeypatch.setattr(arguments, "registry_of", lambda *given: wrong_at(37))
    code, _, err = cli("lower", tmp_path / "a.pt2")
    assert code == 1 and "faulty" in err and output.read_text() == "earlier"
    assert cli("lower", tmp_path / "a.pt2", "--no-verify")[0] == 0
    assert output.stat().st_size > 100 and stat.S_IMODE(output.stat().st_mode) == 0o640


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_file_runs_on_its_own_weights_alone(cli, tmp_path, dtype):
    x, weights = randn(2, 64).to(dtype), tmp_path / "w.ptd"
    for name in "ab":
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(dtype)
        torch.export.save(torch.export.export(model, (x,)), tmp_path / f"{name}.pt2")
        assert cli("lower", tmp_path / f"{name}.pt2", "--weights", weights)[0] == 0
    with Host() as host:
        assert host.run(tmp_path / "a.pte", [Call([x])], weights=weights)[0].error
    (result,) = xnnconfigs.runtime.arm.run(tmp_path / "b.pte", [Call([x])], "neon", weights=weights)
    torch.testing.assert_close(result.outputs[0], model(x), atol=1e-2, rtol=1e-2)
