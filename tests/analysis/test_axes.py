import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import Traced, integers, law, spelled
from xnnconfigs.analysis import axes

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def block():
    return Traced.of_inputs(torch.arange(120.0).view(2, 3, 4, 5))


@pytest.mark.parametrize(
    "text",
    [
        *("x.permute(3, 0, -2, 1)", "x.transpose(1, -1)", "x.mT", "x.exp()", "x[:, 1:]", "x[0]"),
        *("x[..., 1]", "x.reshape(6, 4, 5)", "x.flatten(2)", "x.unsqueeze(2)"),
        *("torch.cat([x, x], 1)", "torch.stack([x, x], 2)", "x.expand(7, 2, 3, 4, 5)"),
    ],
)
def test_an_axis_that_passes_through_can_be_flipped_before_or_after(block, text):
    function, (x,) = spelled(f"lambda x: {text}"), block.example
    node = block.add(function)
    found = {axis: axes.sources_of_axis(node, axis) for axis in range(-function(x).dim(), 0)}
    assert any(found.values())
    for axis, sources in found.items():
        for source_axis in (sources or {}).values():
            assert function(x.flip(source_axis)).equal(function(x).flip(axis))


@pytest.mark.parametrize(
    "text",
    ["x[..., 1:]", "x.flatten(2)", "x.cumsum(0)", "torch.stack([x, x], -1)", "torch.rand_like(x)"],
)
def test_an_axis_that_is_cut_merged_or_new_has_no_source(block, text):
    assert axes.sources_of_axis(block.add(spelled(f"lambda x: {text}")), -1) is None


def test_a_lookup_keeps_the_axes_of_its_indices():
    traced = Traced(F.embedding, integers(2, 3), randn(5, 4))
    assert axes.sources_of_axis(traced.results[0], -2) == {traced.inputs[0]: -1}


@law
@given(st.integers(-4, 3), st.integers(-4, 3))
def test_a_transpose_is_its_permutation(block, first, second):
    (x,), node = block.example, block.add(lambda x: x.transpose(first, second))
    assert x.permute(axes.permutation(node)).equal(x.transpose(first, second))


def test_reshapes_are_seen_through(block):
    (x,), flat = block.inputs, block.add(lambda x: x.reshape(6, 20).clone().flatten())
    assert axes.before_reshapes(flat) is axes.reshaped_from(flat, (2, 3, 4, 5)) is x
    assert axes.reshaped_from(flat, (20, 6)) is None
    assert axes.permutation(block.add(lambda x: x[0, 0].t())) == (1, 0)
