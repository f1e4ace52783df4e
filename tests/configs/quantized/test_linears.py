import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn, randn
from torch.export import Dim
from torchao import quantization as ao

import xnnconfigs
from tests.helpers import Net, export
from tests.quantizers import eight_by_four, pt2e
from xnnconfigs.runtime.calls import Call
from xnnconfigs.testing import Case, check
from xnnconfigs.testing.comparing import chosen_cpus, results_on

WEIGHTS = 256 * 256


def lowered(model, x, share, **options):
    """The drop-in flow, with a plain to_executorch. Returns the file's size and the report."""
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    edge = to_edge_transform_and_lower(torch.export.export(model, (x,)), partitioner=[partitioner])
    buffer, wanted = edge.to_executorch().buffer, model(x).float()
    for cpu in chosen_cpus(None):
        (result,) = results_on(cpu, buffer, [Call([x])])
        assert result.outputs, result.error
        assert (result.outputs[0] - wanted).abs().max() < share * wanted.abs().max()
    return len(buffer), partitioner.report


def layer(config, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(256, 256)).to(dtype)
    model[0].weight.data[3] = 0
    ao.quantize_(model, config)
    return model


def dynamic(dtype, granularity, **settings):
    return ao.Int8DynamicActivationIntxWeightConfig(dtype, granularity, **settings)


ASYMMETRIC = ao.MappingType.ASYMMETRIC
FORMS = {
    "Int8WeightOnlyConfig": (ao.Int8WeightOnlyConfig(), 1e-4, 1.1),
    "Int8DynamicActivationInt8WeightConfig": (
        ao.Int8DynamicActivationInt8WeightConfig(),
        3e-2,
        1.1,
    ),
    "int4 rows": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0), ASYMMETRIC), 1e-4, 0.65),
    "int2 groups": (dynamic(torch.int2, ao.PerGroup(64)), 3e-2, 0.65),
    "asymmetric": (dynamic(torch.int4, ao.PerGroup(32), weight_mapping_type=ASYMMETRIC), 3e-2, 0.8),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_delegated_and_stays_small(form):
    config, share, bytes_per_weight = FORMS[form]
    size, report = lowered(layer(config), randn(2, 3, 256), share)
    assert (report.delegates, report.leftovers) == (1, [])
    assert size < bytes_per_weight * WEIGHTS


@pytest.mark.parametrize("has_vnni", [False, True])
def test_torchao_spells_its_int8_product_by_the_host(monkeypatch, has_vnni):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: has_vnni)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    config, share, _ = FORMS["Int8DynamicActivationInt8WeightConfig"]
    assert not lowered(layer(config), randn(2, 3, 256), share)[1].leftovers


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_quantizes_its_inputs_in_float32(dtype):
    model = layer(dynamic(torch.int4, ao.PerGroup(32)), dtype)
    size, report = lowered(model, randn(3, 256).to(dtype), 3e-2)
    assert not report.leftovers and size < 0.65 * WEIGHTS


def test_asymmetric_weights_keep_their_offsets():
    model = nn.Sequential(nn.Linear(64, 8))
    model[0].weight.data += 1
    lowered(eight_by_four(model, weight_mapping_type=ASYMMETRIC), randn(3, 64), 3e-2)


def test_a_quantized_linear_on_a_constant():
    net = Net(lambda m, x: m.a(m.slots) * x, a=nn.Linear(32, 16), slots=randn(5, 32))
    x = randn(5, 16)
    assert not lowered(pt2e(net, (x,), is_dynamic=True), x, 3e-2)[1].leftovers


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "only if the input is quantized"),
        (dynamic(torch.int8, ao.PerGroup(32)), "groups have 4 bits"),
        (dynamic(torch.int4, ao.PerGroup(16)), "multiple of 32"),
    ],
)
def test_a_form_that_cannot_run_names_its_layer_its_rule_and_a_cure(config, rule):
    program = torch.export.export(layer(config), (randn(3, 256),))
    with pytest.raises(xnnconfigs.LoweringError, match=rf"layer '0'.*{rule}.*PerGroup\(32\)"):
        xnnconfigs.lower(program)


def test_bfloat16_gets_attention_norms_and_caches_and_stays_small():
    def step(m, x, at):
        h = m.norm(m.conv(x.mT).mT) @ m.w + m.places[:2]
        q = h.view(1, 2, 4, 64).transpose(1, 2)
        m.k.index_copy_(2, at, q)
        return F.scaled_dot_product_attention(q, m.k, m.k, torch.arange(16) <= at[:, None])

    parts = {"conv": nn.Conv1d(256, 256, 1), "norm": nn.LayerNorm(256), "places": randn(2, 256)}
    net = Net(step, w=randn(256, 256) / 16, k=torch.zeros(1, 4, 16, 64), **parts).bfloat16()
    first, *more = ((randn(1, 2, 256).bfloat16(), torch.tensor([n, n + 1])) for n in (0, 2))
    outcome = check(Case(net, first, more=more, delegates=2), flow="lower")
    assert outcome.report.fired["cached_attention"]
    assert len(outcome.buffer) < 2.2 * 2 * WEIGHTS


def test_a_cast_through_bfloat16_rounds_as_eager_does():
    check(Case(lambda x: (x * 3).bfloat16().float() * 100, randn(8, 8)))


def test_a_float16_product_with_a_constant_is_packed_once():
    net = Net(lambda m, x: x @ m.w, w=randn(256, 256).half() / 16)
    nodes = {"FullyConnected": 1, "BatchMatrixMultiply": 0}
    assert len(check(Case(net, randn(3, 256).half(), nodes=nodes)).buffer) < 2.1 * WEIGHTS


def tied_model():
    def step(m, ids):
        return m.head(m.body(m.table(ids)).tanh())

    net = Net(step, table=nn.Embedding(4096, 64), body=nn.Linear(64, 64))
    net.head = nn.Linear(64, 4096, bias=False)
    net.head.weight = net.table.weight
    return net


@pytest.mark.parametrize(
    ("form", "bytes_per_weight", "cosine"),
    [(None, 4.2, 1), ("int8", 1.25, 0.9995), ("int4", 0.7, 0.97), ("float16", 4.2, 0.99999)],
)
def test_one_word_quantizes_and_a_tied_table_is_stored_once(form, bytes_per_weight, cosine):
    net, ids = tied_model(), torch.randint(4096, (1, 5))
    program = export(net, ids, dynamic=({1: Dim("length", max=9)},))
    weights = copy.deepcopy(program.state_dict)
    buffer = xnnconfigs.lower(program, quantize=form).buffer
    assert len(buffer) < bytes_per_weight * 4096 * 64
    for cpu in chosen_cpus(None):
        (got,) = results_on(cpu, buffer, [Call([ids])])[0].outputs
        assert torch.cosine_similarity(got.flatten(), net(ids).flatten(), 0) > cosine - 1e-6
    torch.testing.assert_close(program.state_dict, weights, rtol=0, atol=0)


def test_layers_are_left_out_by_name():
    program = export(tied_model(), torch.tensor([[1, 2]]))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8", keep_float=["b*"])
    partitioner.prepare(program)
    assert partitioner.report.fired["quantize"] == 2
    with pytest.raises(ValueError, match="Did you mean 'body'"):
        xnnconfigs.lower(program, quantize="int8", keep_float="bdy")
    with pytest.raises(ValueError, match="Did you mean 'int8'"):
        xnnconfigs.lower(program, quantize="in8")
    with pytest.raises(ValueError, match="needs a flow that rewrites"):
        to_edge(program).to_backend(xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8"))


def test_verify_names_the_layer_that_causes_the_error():
    net = Net(lambda m, x: m.calm(x) + m.wild(x), calm=nn.Linear(64, 64), wild=nn.Linear(64, 64))
    net.wild.weight.data[:, ::32] = 3
    result = xnnconfigs.verify(export(net, randn(8, 64)), quantize="int4")
    assert result and 0.9 < result.accuracy.cosine < 0.9999
    assert list(result.accuracy.layers) == ["wild", "calm"]
    assert "of it from wild" in str(result)
