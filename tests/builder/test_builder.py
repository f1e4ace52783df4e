"""The builder alone. On constants it computes its result at once, which PyTorch can check."""

import math

import pytest
import sympy
import torch
from torch import randn

from tests.helpers import registry
from xnnconfigs import Builder, Cause, Refusal, lowering
from xnnconfigs.builder.graph import Tensor, ops_behind
from xnnconfigs.builder.layout import Layout
from xnnconfigs.builder.value import value_of
from xnnconfigs.core.sizes import Ranges
from xnnconfigs.testing import Case, check


@pytest.fixture
def b():
    return Builder(Layout(Ranges({})))


def given(b, *shape):
    return value_of(b, Tensor(shape, torch.float32))


def kinds(value):
    return [op.kind for op in ops_behind([value.tensor])]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1],
        lambda x: x[-1, :, 1:],
        lambda x: x[..., ::2],
        lambda x: x[None, :, -2, None],
        lambda x: x[:, :-1, ..., 3],
        lambda x: x**3,
        lambda x: x**-1.5,
        lambda x: (2 - x) / x[0] * -x,
    ],
)
def test_operators_mean_what_they_mean_in_pytorch(b, function):
    data = torch.rand(2, 3, 4) + 0.5
    torch.testing.assert_close(b.read(function(b.constant(data))), function(data))


def codes(b, *shape):
    return b.constant(torch.zeros(shape), torch.int8)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda b: b.reshape(given(b, 2, 3), (3,)),
        lambda b: b.reshape(given(b, 2, 3), (4, -1)),
        lambda b: b.reshape(given(b, 2, 3), (-1, -1)),
        lambda b: given(b, 3, 4) + given(b, 5),
        lambda b: given(b, 3, 4) @ given(b, 5, 2),
        lambda b: given(b, 2, 3, 4) @ given(b, 3, 4, 2),
        lambda b: b.linear(given(b, 3, 4), b.constant(randn(2, 5))),
        lambda b: b.concat([given(b, 3, 4), given(b, 2, 5)], 0),
        lambda b: b.permute(given(b, 3, 4), (0, 0)),
        lambda b: b.squeeze(given(b, 3, 4), 0),
        lambda b: b.expand(given(b, 3, 4), (3, 8)),
        lambda b: b.mean(given(b, 3, 4), [2]),
        lambda b: b.conv2d(given(b, 1, 3, 4, 4), b.constant(randn(2, 4, 1, 1))),
        lambda b: b.quantized_linear(given(b, 8), codes(b, 2, 8), b.constant(randn(3, 1)), None, 8),
        lambda b: given(b, 3)[3],
    ],
)
def test_an_impossible_shape_is_an_error(b, mistake):
    with pytest.raises(ValueError):
        mistake(b)


@pytest.mark.parametrize(("bits", "groups"), [(8, 2), (4, 4)])
def test_groups_that_xnnpack_lacks_are_refused(b, bits, groups):
    with pytest.raises(Refusal, match="groups have 4 bits") as caught:
        b.quantized_linear(
            given(b, 3, 64), codes(b, 2, 64), b.constant(randn(2, groups)), None, bits
        )
    assert caught.value.cause is Cause.QUANTIZATION


def test_a_permutation_waits_until_a_layout_is_needed(b):
    turned = b.sin(b.transpose(given(b, 2, 3), 0, 1))
    assert (turned.shape, kinds(turned)) == ((3, 2), ["Sin"])
    assert kinds(b.softmax(turned, -1)) == ["Sin", "StaticTranspose", "Softmax"]


def test_equal_nodes_are_made_once_and_reshapes_merge(b):
    x = given(b, 2, 6)
    assert kinds(b.sin(x) + b.sin(x)) == ["Sin", "Add"]
    assert kinds(b.reshape(b.reshape(x, (3, 4)), (12,))) == ["StaticReshape"]


def test_only_small_constants_can_be_read(b):
    assert b.read(b.constant(randn(65))) is b.read(given(b, 2)) is b.read(sympy.Symbol("s")) is None
    assert b.read(2.5) == 2.5


@lowering(torch.ops.aten.where.self, name="blend")
def blend(b, condition, x, other):
    fill = b.read(other)
    b.require(fill is not None and fill.isfinite().all(), "its other branch may not be finite")
    chosen = b.cast(condition, x.dtype)
    return x * chosen + other * (1 - chosen)


@pytest.mark.parametrize("flow", ["transform_and_lower", "prepared", "to_backend"])
def test_a_lowering_can_refuse_a_constant_by_its_value(flow):
    def masked(x, keep):
        return torch.where(keep, x, 0.5), torch.where(keep, x, -math.inf)

    case = Case(masked, (randn(3, 4), randn(3, 4) > 0), refused="may not be finite")
    assert check(case, flow=flow, registry=registry(blend)).report.fired["blend"] == 1
