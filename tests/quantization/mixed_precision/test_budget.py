import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, randn

from tests.graphs import Traced, law
from xnnconfigs.errors import InputError
from xnnconfigs.quantization.formats import INT4, INT4_G32, INT8
from xnnconfigs.quantization.layers import Weights
from xnnconfigs.quantization.mixed_precision.budget import Budget
from xnnconfigs.quantization.plan import Choice, Plan
from xnnconfigs.quantization.plan_builder import PlanBuilder

pytestmark = pytest.mark.unit


FORMATS = (INT4, INT4_G32, INT8)
BYTES = {INT4: 256 * 128 + 256 * 4, INT4_G32: 256 * 128 + 256 * 8 * 2, INT8: 256 * 256 + 256 * 4}


@pytest.fixture(scope="module")
def layers():
    net = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3)))
    return Weights().layers_of(Traced(lambda m, x: m.net(x), randn(2, 256), net=net).method())


def builder_of(layers):
    builder = PlanBuilder(Plan(), [layers[0].method], layers)
    builder.choices = {layer.weight: Choice(INT4_G32, alternatives=FORMATS) for layer in layers}
    return builder


def spent(layers, max_size, harms, reserved=0):
    builder = builder_of(layers)
    losses = {
        layer.weight: dict(zip(FORMATS, (harm, harm * 0.8, 0), strict=True))
        for layer, harm in zip(layers, harms, strict=True)
    }
    Budget(max_size, True, reserved).spend(builder, losses)
    return builder, [builder.choices[layer.weight].format for layer in layers]


@law
@given(st.integers(115_000, 230_000), st.lists(st.floats(0.01, 9), min_size=3, max_size=3))
def test_it_keeps_to_the_size_and_leaves_no_step_that_fits(layers, max_size, harms):
    builder, formats = spent(layers, max_size, harms)
    assert builder.upgraded_bytes == sum(BYTES[each] - BYTES[INT4] for each in formats)
    assert sum(map(BYTES.get, formats)) < builder.estimated_bytes <= max_size
    steps = [b - BYTES[each] for each in formats for b in BYTES.values() if b > BYTES[each]]
    assert all(builder.estimated_bytes + step > 0.99 * max_size for step in steps)


def test_the_most_harmed_layer_gets_the_bytes(layers):
    assert spent(layers, 145_000, [0, 100, 0])[1] == [INT4, INT8, INT4]
    assert spent(layers, 145_000, [1, 100, 0], reserved=20_000)[1] == [INT4_G32, INT4_G32, INT4]


def test_by_default_it_spends_no_more_than_groups_of_32(layers):
    assert spent(layers, None, [1, 100, 1])[1] == [INT4_G32] * 3


def test_weights_that_cannot_fit_are_refused(layers):
    Budget(3 * BYTES[INT4], True).require_fit(builder_of(layers))
    with pytest.raises(InputError, match="the weights alone"):
        Budget(3 * BYTES[INT4] - 1, True).require_fit(builder_of(layers))
