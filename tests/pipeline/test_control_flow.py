"""Branches and loops on the real runtime, beside eager PyTorch."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.export import export as export_by_recipe
from torch import cond, nn, randn, tensor
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as each_row
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import xnnconfigs
from tests.helpers import Net, export, kernels, runner
from xnnconfigs.core import routine
from xnnconfigs.errors import InputError, LoweringError
from xnnconfigs.runtime import arm
from xnnconfigs.runtime.calls import HANGS, Call
from xnnconfigs.runtime.host import Host

ROWS = {0: Dim("rows", min=1, max=9)}


def net(function):
    parts = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 32), "stack": randn(3, 32, 32) / 6}
    state = {"total": torch.ones(32), "cache": torch.zeros(6, 32)}
    return Net(function, **parts, **state).requires_grad_(False).eval()


def both(m, x):
    return cond(x.mean() > 0, lambda x: m.a(x), lambda x: m.b(x).sin(), (x,))


def nested(m, x):
    def deeper(x):
        def step(count, y):
            return count + 1, cond(count % 2 == 0, lambda y: m.a(y), lambda y: y.tanh(), (y,))

        return while_loop(lambda count, y: count < 3, step, (tensor(0), x.clone()))[1]

    return m.b(cond(x.mean() > 0, deeper, lambda x: x * 2, (x,))) + x


def swapped(m, x):
    def step(count, p, q):
        return count + 1, q.clone(), p + m.a(q)

    return while_loop(lambda count, *_: count < x.shape[0], step, (0, x.clone(), x.cos()))[1:]


def stacked_rows(m, x):
    def step(carry, row):
        return carry + m.a(row), (carry.sum(), m.b(x) * row)

    return scan(step, torch.zeros(32), x, reverse=True)


def stacked_layers(m, x):
    return scan(lambda y, weight: (F.linear(y, weight).tanh(), y.mean()), x, m.stack)


def by_size(m, x):
    wide = lambda x: m.a(x).reshape(x.shape[0] * 2, 16) / x.shape[0]  # noqa: E731
    return cond(x.shape[0] > 3, wide, lambda x: x[:, :16].clone(), (x,))


def selected(m, x):
    rows = x[x[:, 0] > 0]
    return cond(x[0, 1] > 0, lambda r: m.a(r), lambda r: r.exp(), (rows,)).sum(0), rows


def stateful(m, x):
    m.cache.index_copy_(0, tensor([2]), m.cache[2:3] + x[:1])
    before = m.total * 2
    y = cond(x.mean() > 0, lambda c: m.a(c).sum(0), lambda c: c.mean(0), (m.cache,))
    m.total.add_(y)
    return before + m.total, m.cache.sum(0)


def writes_its_input(m, x):
    x.mul_(2)
    return {"y": both(m, x), "rows": x.shape[0], "x": x.t()}


def a_constant_result(m, x):
    return cond(x.mean() > 0, lambda: m.a.weight * 2, lambda: m.stack[0].clone()) @ x.t()


FORMS = [
    *(both, nested, swapped, stacked_rows, stacked_layers, by_size, selected, stateful),
    *(writes_its_input, a_constant_result, lambda m, x: each_row(lambda row: m.a(row).relu(), x)),
]


def inputs():
    found = [randn(rows, 32) + shift for rows, shift in ((4, 1), (9, -1), (1, 1), (2, -1), (5, 0))]
    found[3][:, :2] = tensor([-1, 1])  # It selects no row.
    return found


def assert_runs_as(model, buffer, tolerance=1e-4):
    calls = inputs()
    runs = [[run(x.clone()) for x in calls] for run in [runner(buffer)]]
    if "dotprod" in os.environ.get("XNNCONFIGS_CPU", ""):
        runs.append([r.outputs for r in arm.run(buffer, [Call([x]) for x in calls], "dotprod")])
    for results in runs:
        eager = copy.deepcopy(model)
        for got, x in zip(results, calls, strict=True):
            wanted = tree_leaves(eager.function(eager, x.clone()))
            torch.testing.assert_close(got[-len(wanted) :], wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("function", FORMS)
def test_each_form_is_right_and_its_layers_are_delegated(function):
    model = net(function)
    buffer = xnnconfigs.lower(export(copy.deepcopy(model), randn(4, 32), dynamic=(ROWS,))).buffer
    assert_runs_as(model, buffer)
    assert not {"aten::addmm", "aten::mm", "aten::tanh"} & set(kernels(buffer))


@pytest.mark.parametrize(("function", "count"), [(nested, 2), (stacked_layers, 3)])
def test_the_layers_of_bodies_are_calibrated_and_quantized(function, count):
    model, samples = net(function), [(x,) for _ in range(3) for x in inputs()]
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8", calibration=samples)
    lowered = xnnconfigs.lower(export(model, randn(4, 32), dynamic=(ROWS,)), partitioner)
    assert [weight.format for weight in partitioner.report.weights] == ["int8"] * count
    assert partitioner.report.check.outcome == "passed"
    assert_runs_as(model, lowered.buffer, 0.08)


def test_a_weight_is_stored_once_and_regions_share_their_memory():
    def chain(m, x):
        for _ in range(4):
            x = cond(x.mean() > 0, lambda x: m.big(x), lambda x: m.big(x).cos(), (x,))
        return x

    program = export(Net(chain, big=nn.Linear(256, 256)).requires_grad_(False), randn(64, 256))
    lowered = xnnconfigs.lower(program)
    (plan,) = lowered.executorch_program.execution_plan
    assert lowered.methods == {"forward"} and len(lowered.buffer) < 1.3 * 4 * 256**2
    assert sum(plan.non_const_buffer_sizes) < 6 * 64 * 256 * 4


def test_the_recipe_and_unplanned_inputs():
    model = net(nested)
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    recipe = xnnconfigs.recipe(backend_config=config)
    session = export_by_recipe(model, [(randn(4, 32),)], recipe, dynamic_shapes=((ROWS,),))
    assert_runs_as(model, session.get_pte_buffer())
    assert len(session.get_exported_program().graph_signature.user_inputs) == 1


def test_the_partitioners_own_flow_names_lower():
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    edge = to_edge_transform_and_lower(
        export(net(both), randn(4, 32), dynamic=(ROWS,)), None, [partitioner]
    )
    assert edge.to_executorch().buffer and "xnnconfigs.lower" in partitioner.report.notes[0]
    with pytest.raises(LoweringError, match=r"while_loop at .*xnnconfigs.lower"):
        to_edge_transform_and_lower(export(net(nested), randn(4, 32)), None, [partitioner])


def test_the_commands_show_branches_and_say_which_was_never_taken(cli, tmp_path):
    def rare(m, x):
        return cond(
            x.sum() == 12345, lambda x: m.a(x).sum(0), lambda x: stacked_rows(m, x)[0], (x,)
        )

    torch.export.save(export(net(rare), randn(4, 32) + 1), path := tmp_path / "m.pt2")
    code, out, _ = cli("verify", path)
    assert code == 0 and "skipped  the true branch of the cond at" in out
    assert "in the body of the scan at" in cli("explain", path, "--profile")[1]
    assert cli("lower", path, "-o", tmp_path / "m.pte")[0] == 0
    out = cli("inspect", tmp_path / "m.pte", "--nodes")[1]
    assert "in a loop" in out and "in a branch" in out


def test_a_loop_that_does_not_end_is_stopped(monkeypatch):
    def halved(x):
        return while_loop(lambda y: y.abs().amax() > 1, lambda y: (y / 2,), (x,))

    monkeypatch.setattr(routine, "_MOST_ROUNDS", 300)
    program, endless = export(halved, randn(4) * 99), torch.full((4,), torch.inf)
    assert xnnconfigs.verify(program)
    with pytest.raises(InputError, match="a loop has not ended after"):
        xnnconfigs.verify(program, inputs=[(endless,)])
    with Host() as host:
        host.run(buffer := xnnconfigs.lower(program).buffer, [Call([randn(4)])])
        assert host.run(buffer, [Call([endless])], timeout=0.5) == [HANGS]
