"""The check passes no wrong file, refuses no right one, and each flow keeps its promises."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from executorch.export import export as by_recipe
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, registry
from tests.quantization.test_plan import mlp, samples
from xnnconfigs.errors import CheckError, InputError


@xnnconfigs.rewrite(torch.ops.aten.sin.default)
def sine_as_cosine(graph, node):
    return graph.call(torch.ops.aten.cos.default, node.args[0])


def writes_state(m, x):
    y = x + m.past
    m.past.copy_(x.sin())
    return y


def writes_input(x):
    doubled = x * 2
    x.copy_(x.sin())
    return doubled


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.sin(), F.layer_norm(x * 9, (8,)).sum(-1)),
        Net(writes_state, past=torch.zeros(4, 8)),
        writes_input,
    ],
    ids=["beside a noisy output", "in the state", "in an input"],
)
def test_a_fault_is_found(model):
    result = xnnconfigs.verify(export(model, randn(4, 8)), registry=registry(sine_as_cosine))
    assert not result and result.culprit == "sine_as_cosine"


def test_draws_and_indices_among_equals_are_judged_by_what_is_determined():
    def picks(x):
        return x.median(-1), x.softmax(-1).multinomial(1)

    assert xnnconfigs.verify(export(picks, torch.randint(3, (4, 9)).float()))


def test_a_loss_limit_holds_without_samples_and_behind_a_topk():
    program = export(Net(lambda m, x: m.net(x).topk(5).values, net=mlp()), randn(32, 128))
    with pytest.raises(CheckError, match="selected from"):
        xnnconfigs.lower(program, quantize="int8", max_loss=1e-12)


def test_a_nan_sample_is_blamed():
    calls = samples()
    calls[2][0][0, 0] = torch.nan
    with pytest.raises(InputError, match=r"sample \d.*NaN"):
        xnnconfigs.lower(torch.export.export(mlp(), calls[0]), quantize="int8", calibration=calls)


def test_a_flow_that_cannot_see_the_file_rejects_its_size():
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int4", max_size=37000)
    with pytest.raises(InputError, match=r"xnnconfigs\.lower"):
        to_edge_transform_and_lower(export(mlp(), randn(2, 128)), partitioner=[partitioner])


def test_the_recipe_and_an_etrecord_give_the_file_of_lower():
    table, ids = nn.Embedding(2000, 128), torch.tensor([[1, 2, 3]])
    net = Net(lambda m, ids: F.linear(m.table(ids).tanh(), m.table.weight), table=table)
    wanted = xnnconfigs.lower(export(net, ids)).buffer
    assert xnnconfigs.lower(export(net, ids), generate_etrecord=True).buffer == wanted
    assert by_recipe(net, [(ids,)], xnnconfigs.recipe()).get_pte_buffer() == wanted


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
def test_a_written_file_is_verified_against_its_own_program_alone(tmp_path, options):
    own, other = (export(nn.Linear(64, 64), randn(8, 64)) for _ in range(2))
    (path := tmp_path / "a.pte").write_bytes(xnnconfigs.lower(own, **options).buffer)
    assert xnnconfigs.verify(own, pte=path) and not xnnconfigs.verify(other, pte=path)
