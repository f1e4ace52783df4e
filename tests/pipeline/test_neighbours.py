"""Other partitioners, ExecuTorch's Inspector, and recurrent layers that torch.export would fix."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, runner
from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.host import Host

INSPECT = """
import sys
from executorch.devtools import Inspector
for block in Inspector(etdump_path=sys.argv[1], etrecord=sys.argv[2]).event_blocks:
    print([event.stack_traces for event in block.events if "cumsum" in event.name])
"""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).view(1, 8, 3, 4, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)).cumsum(1)


@pytest.fixture
def program():
    return export(Block(), randn(1, 8, 32))


def backends(manager):
    return [delegate.id for delegate in manager.executorch_program.execution_plan[0].delegates]


def test_an_accelerator_gets_what_it_gets_before_stock(program):
    stock = to_edge_transform_and_lower(
        program, partitioner=[VulkanPartitioner(), XnnpackPartitioner()]
    )
    ours = xnnconfigs.ExtendedXnnpackPartitioner()
    assert backends(xnnconfigs.lower(program, [VulkanPartitioner(), ours])) == backends(
        stock.to_executorch()
    )
    to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner(), ours])
    assert "took from it scaled_dot_product_attention" in str(ours.report)
    with pytest.raises(TypeError, match="after any other"):
        xnnconfigs.lower(program, [ours, VulkanPartitioner()])


def test_the_inspector_names_a_fallback_op_s_source_line(program, tmp_path):
    manager = xnnconfigs.lower(program, generate_etrecord=True)
    manager.get_etrecord().save(tmp_path / "record")
    with Host() as host:
        host.run(manager.buffer, [Call([randn(1, 8, 32)])], etdump=tmp_path / "dump")
    command = [sys.executable, "-c", INSPECT, tmp_path / "dump", tmp_path / "record"]
    assert "flatten(2)).cumsum(1)" in subprocess.check_output(command, text=True)


def test_strict_attention_passes_though_its_mask_has_integer_helpers():
    def step(m, x, at):
        m.cache.index_copy_(2, at, x)
        return F.scaled_dot_product_attention(x, m.cache, m.cache, torch.arange(32) <= at[:, None])

    program = export(
        Net(step, cache=torch.zeros(1, 2, 32, 4)), randn(1, 2, 1, 4), torch.tensor([0])
    )
    strict = ["scaled_dot_product_attention"]
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(strict=strict)
    xnnconfigs.lower(program, partitioner)
    called = {leftover.called for leftover in partitioner.report.leftovers}
    assert "attention_helpers" in called and called.isdisjoint(strict)
    with pytest.raises(xnnconfigs.StrictError):
        xnnconfigs.lower(program, strict=strict, disable=["attention"])


@pytest.mark.parametrize("layer", [nn.LSTM(8, 6, 2, bidirectional=True), nn.GRU(8, 6)])
def test_a_recurrent_layer_takes_any_length_and_batch(layer):
    sizes = {0: Dim("length", max=50), 1: Dim("batch", max=4)}
    program = xnnconfigs.export_program(layer.eval(), (randn(5, 2, 8),), dynamic_shapes=[sizes])
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(
        strict=["linear", "sigmoid", "tanh", "addmm"]
    )
    run = runner(xnnconfigs.lower(program, partitioner).buffer)
    for x in (randn(50, 4, 8), randn(1, 1, 8), randn(9, 3, 8)):
        torch.testing.assert_close(list(run(x)), tree_leaves(layer(x)))
