import pytest
import torch
import torch.nn.functional as F
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch import randn

import xnnconfigs
from tests.helpers import Net, export, kernels, runner
from xnnconfigs.pipeline import job
from xnnconfigs.pipeline.prepare.functional import functional_copy


def step(m, x, at):
    m.cache.index_copy_(1, at, x[:, :2].transpose(1, 2).sin())
    heads = m.cache.transpose(1, 2)
    return F.scaled_dot_product_attention(x[:, :2], heads, heads, at[:, None] >= torch.arange(8))


def peek(m, x, at):
    return x @ (m.cache[0, :4, 0] + 1)


def methods(start, *names):
    """Exported methods over one cache, each with its inputs and its eager module."""
    spans = {"prefill": (step, 1, 4), "decode": (step, 4, 5), "peek": (peek, 0, 2)}
    cache, found = start(1, 8, 2, 4), {}
    for name in names:
        function, first, end = spans[name]
        found[name] = (
            Net(function, cache=cache),
            (randn(1, 2, end - first, 4), torch.arange(first, end)),
        )
    return {name: export(net, *inputs) for name, (net, inputs) in found.items()}, found


def sharing():
    planner = MemoryPlanningPass(share_mutable_buffers=True)
    return ExecutorchBackendConfig(memory_planning_pass=planner)


def assert_same_calls(buffer, eager, *order):
    run = runner(buffer)  # It loads each method at its first call.
    for name in order:
        net, inputs = eager[name]
        torch.testing.assert_close(run(*inputs, name=name)[0], net(*inputs))


@pytest.mark.parametrize("start", [torch.zeros, randn])
@pytest.mark.parametrize("names", [("prefill", "decode"), ("peek", "prefill", "decode")])
def test_methods_share_their_cache(start, names):
    programs, eager = methods(start, *names)
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(strict=["softmax", "bmm", "matmul"])
    with pytest.raises(
        xnnconfigs.LoweringError, match=r"'cache'.*one method.*share_mutable_buffers"
    ):
        xnnconfigs.lower(programs, partitioner)
    buffer = xnnconfigs.lower(programs, partitioner, backend_config=sharing()).buffer
    assert_same_calls(buffer, eager, *names, *names)
    if start is torch.zeros and "peek" not in names:
        assert "aten::index_put_" in kernels(buffer)


def plainly_shared(programs):
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(disable=["kv_cache"])
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
    return edge.to_executorch(sharing()).buffer


def test_a_later_method_does_not_fold_what_an_earlier_one_writes():
    programs, eager = methods(torch.zeros, "prefill", "peek")
    assert_same_calls(plainly_shared(programs), eager, "prefill", "peek")


def test_a_buffer_that_was_folded_before_its_writer_came_is_warned_of():
    with pytest.warns(UserWarning, match="cannot share the buffer 'cache'"):
        plainly_shared(methods(torch.zeros, "peek", "prefill")[0])


def test_size_names_hold_across_methods():
    def ramp(x, n):
        return torch.arange(n.item(), dtype=torch.float32)[:, None] * x

    inputs = randn(4), torch.tensor(3)
    programs = {name: export(ramp, *inputs) for name in "ab"}
    run = runner(xnnconfigs.lower(programs, size_bounds={"u0": 5}).buffer)
    torch.testing.assert_close(run(*inputs, name="b")[0], ramp(*inputs))


def test_each_method_is_traced_once(monkeypatch):
    traced = []
    monkeypatch.setattr(job, "functional_copy", lambda p: traced.append(p) or functional_copy(p))
    xnnconfigs.lower({name: export(torch.sin, randn(4)) for name in "ab"})
    assert len(traced) == 2
