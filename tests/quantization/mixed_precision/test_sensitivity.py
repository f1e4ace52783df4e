import pytest
import torch
from torch import randn

from tests.graphs import Traced, calls_of
from xnnconfigs.core.progress import silent
from xnnconfigs.quantization.mixed_precision.sensitivity import NoiseSource, effect_of, losses

pytestmark = pytest.mark.unit


ROWS = 4000


def loss_of(function, error, vocabularies=()):
    """Of adding `error` to the result of the function's `sin`."""
    method = Traced(function, x := randn(ROWS, 1, 6)).method()
    (node,) = calls_of(method.model.graph, "sin")
    source = NoiseSource("sin", node, lambda values, result: effect_of(error, True))
    return losses(method, [source], method.calls, set(vocabularies), silent)["sin"], x, method.notes


def test_for_logits_it_is_twice_the_kl_divergence():
    error = randn(ROWS, 1, 6) * 0.01
    loss, x, notes = loss_of(lambda x: x.sin() * 3, error, [6])
    before, after = ((3 * y.double()).log_softmax(-1) for y in (x.sin(), x.sin() + error))
    assert loss == pytest.approx(2 * float((before.exp() * (before - after)).sum() / ROWS), 0.1)
    assert not notes


def test_for_a_signal_it_is_the_squared_relative_error():
    error, gains = randn(ROWS, 1, 6) * 0.01, torch.tensor([9.0, 1, 1, 0, 0, 0])
    loss, x, _ = loss_of(lambda x: x.sin() * gains, error)
    assert loss == pytest.approx(float((error * gains).norm() / (x.sin() * gains).norm()) ** 2, 0.1)


def test_a_shift_of_all_logits_costs_nothing():
    assert loss_of(lambda x: x.sin() * 3, torch.ones(ROWS, 1, 6), [6])[0] < 1e-9


def test_a_failed_backward_pass_is_noted_and_each_layer_counts_its_own_error():
    error = randn(ROWS, 1, 6) * 0.01
    loss, x, (note,) = loss_of(lambda x: torch.igamma(x.sin() + 2, x.exp()), error)
    assert "the backward pass failed" in note and "igamma" in note
    assert loss == pytest.approx(float(error.norm() / x.sin().norm()) ** 2, 0.1)
