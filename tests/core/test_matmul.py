"""The export's own matmul equals torch's, on both sides of the size where its form changes."""

import pytest
import torch
from torch import randn

from xnnconfigs.core.matmul import linear
from xnnconfigs.core.widened import Widened


@pytest.mark.parametrize(
    ("rows", "outputs"),
    [((0,), 9), ((3,), 0), ((3,), 5), ((), 9000), ((1,), 9000), ((9000,), 1), ((2, 70), 90)],
)
def test_it_equals_a_matmul(rows, outputs):
    x, weight = randn(*rows, 512), randn(512, outputs).t()
    wanted = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(linear(x, weight), wanted, rtol=1e-4, atol=1e-3)


def test_nan_and_inf_stay_in_their_rows():
    x, weight = randn(70, 512), randn(300, 512)
    x[3, 5], x[9, 0] = torch.nan, torch.inf
    torch.testing.assert_close(
        linear(x, weight), x @ weight.T, rtol=1e-4, atol=1e-3, equal_nan=True
    )


def test_a_widened_weight_gives_contiguous_results_and_gradients():
    x, weight = randn(40, 512, requires_grad=True), randn(1500, 512).bfloat16()
    got = x @ Widened(weight).t()
    assert got.is_contiguous()
    torch.testing.assert_close(got, x @ weight.float().T, rtol=1e-4, atol=1e-3)
    got.sum().backward()
    torch.testing.assert_close(x.grad[7], weight.float().sum(0), rtol=1e-4, atol=1e-3)
