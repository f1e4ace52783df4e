import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.config import AddConfig, LinearConfig
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, runner
from tests.quantizers import pt2e
from xnnconfigs import ExtendedXnnpackPartitioner
from xnnconfigs.testing import Case, check


def block():
    def step(m, x):
        h = m.norm(m.a(x))
        return F.scaled_dot_product_attention(h, h, h, is_causal=True) + x

    return Net(step, a=nn.Linear(8, 8), norm=nn.LayerNorm(8))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"per_op_mod": True}, TypeError, "Did you mean 'per_op_mode'"),
        ({"enable_bf61": True}, TypeError, "Did you mean 'enable_bf16'"),
        ({"disable": ["atention"]}, ValueError, "Did you mean 'attention'"),
        ({"enable": "linearconfig"}, ValueError, "Did you mean 'LinearConfig'"),
        ({"enable": ["rope"], "disable": ["rope"]}, ValueError, "both"),
        ({"size_bounds": -1}, ValueError, "positive"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        ExtendedXnnpackPartitioner(**options)


def test_the_flows_with_rewriting_give_the_same_graph():
    case = Case(block(), randn(1, 2, 4, 8))
    outcomes = [check(case, flow=flow) for flow in ("transform_and_lower", "prepared", "lower")]
    assert outcomes[0].nodes == outcomes[1].nodes == outcomes[2].nodes


def test_plain_to_backend_is_right_and_keeps_the_arithmetic():
    outcome = check(
        Case(block(), randn(1, 2, 4, 8), may_stay=["where"], delegates=None), flow="to_backend"
    )
    assert outcome.report.fired["layer_norm"]


def test_the_free_to_backend_function():
    edge = to_edge(export(nn.LayerNorm(8), randn(2, 8))).exported_program()
    lowered = to_backend(edge, ExtendedXnnpackPartitioner()).graph_module.lowered_module_0
    assert {lowered.backend_id} == {"XnnpackBackend"}


def test_several_methods():
    x, net, partitioner = randn(1, 2, 4, 8), block(), ExtendedXnnpackPartitioner()
    programs = {"one": export(net, x), "two": export(torch.sin, x)}
    for _ in range(2):  # A second lowering starts a new report.
        manager = to_edge_transform_and_lower(programs, partitioner=[partitioner]).to_executorch()
        assert (len(partitioner.report.methods), partitioner.report.delegates) == (2, 2)
    run = runner(manager.buffer)
    torch.testing.assert_close(run(x, name="one")[0], net(x))
    torch.testing.assert_close(run(x, name="two")[0], x.sin())
    assert {d.id for plan in manager.executorch_program.execution_plan for d in plan.delegates} == {
        "XnnpackBackend"
    }


def test_the_callers_program_is_unchanged_and_the_prepared_one_runs():
    x = randn(1, 2, 4, 8)
    program = export(block(), x)
    text, weights = str(program), copy.deepcopy(program.state_dict)
    metadata = [dict(node.meta) for node in program.graph.nodes]
    prepared = ExtendedXnnpackPartitioner().prepare(program)
    xnnconfigs.lower(program)
    assert str(program) == text
    assert [node.meta.keys() for node in program.graph.nodes] == [meta.keys() for meta in metadata]
    torch.testing.assert_close(program.state_dict, weights, rtol=0, atol=0)
    torch.testing.assert_close(prepared.module()(x), program.module()(x))


@pytest.mark.parametrize(
    ("options", "outside", "delegates"),
    [
        ({"per_op_mode": True}, set(), 3),
        ({"configs": [LinearConfig, AddConfig]}, {"sigmoid"}, 2),
        ({"disable": ["SigmoidConfig"]}, {"sigmoid"}, 2),
        ({"disable": ["unary", "linear"]}, set(), 1),
        ({"config_precisions": ConfigPrecisionType.DYNAMIC_QUANT}, {"addmm", "sigmoid", "add"}, 0),
    ],
)
def test_stocks_arguments(options, outside, delegates):
    net = Net(lambda m, x: m.a(x).sigmoid() + x, a=nn.Linear(8, 8))
    outcome = check(Case(net, randn(2, 8), may_stay=None, delegates=delegates), **options)
    assert outcome.computed_outside == outside


def test_weights_can_stay_outside_the_delegate():
    case = Case(nn.Linear(8, 8), randn(2, 8))
    assert check(case, force_non_static_weights_for_f32_linear=True).report.fired["LinearConfig"]


@pytest.mark.parametrize("disable", [[], ["unary"]])
def test_stocks_switch_for_bfloat16(disable):
    net = Net(lambda m, x: m.a(x).sigmoid() * x, a=nn.Linear(8, 8).bfloat16())
    outcome = check(Case(net, randn(2, 8).bfloat16()), enable_bf16=True, disable=disable)
    assert outcome.report.fired["SigmoidConfig"] == len(disable)
    assert isinstance(ExtendedXnnpackPartitioner(), XnnpackPartitioner)


def test_a_linear_in_a_branch():
    net = Net(
        lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )
    x = randn(3, 8).abs()
    assert check(Case(net, x, more=[-x], delegates=3)).report.fired["linear"] == 2


def test_a_quantized_network_with_float_ops_between():
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.GELU(),
        nn.Conv2d(8, 4, 1),
        nn.Flatten(),
        nn.Linear(36, 5),
    )
    x = randn(2, 3, 8, 8)
    model, partitioner = pt2e(nn.Sequential(*layers), (x,)), ExtendedXnnpackPartitioner()
    got = runner(xnnconfigs.lower(torch.export.export(model, (x,)), partitioner).buffer)(x)[0]
    assert (got - model(x)).abs().max() < 0.03 * model(x).abs().max()
    assert (partitioner.report.delegates, partitioner.report.fired["static_convolution"]) == (1, 2)


@pytest.mark.parametrize(("split", "delegates"), [(True, 3), (False, 1)])
def test_large_weights_load_in_three_parts(split, delegates):
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(10)))
    check(Case(layers, randn(2, 1024), delegates=delegates), flow="lower", split_weights=split)


def test_the_recipe_for_executorch_export():
    from executorch.export import export as run_recipe

    from tests.configs.kv_cache.test_update import cached
    from tests.helpers import kernels

    case = cached()
    session = run_recipe(copy.deepcopy(case.model), [case.inputs], xnnconfigs.recipe())
    buffer = session.get_pte_buffer()
    torch.testing.assert_close(runner(buffer)(*case.inputs)[0], case.model(*case.inputs))
    assert kernels(buffer).count("aten::index_put_") == 2
