import torch
from torch import nn, randn

import xnnconfigs
from tests.helpers import export, runner


def test_rows_with_a_large_mean_are_as_accurate_as_exact_arithmetic():
    x = randn(4, 768) + 1e4
    got = runner(xnnconfigs.lower(export(nn.LayerNorm(768), x)).buffer)(x)[0]
    torch.testing.assert_close(
        got, nn.functional.layer_norm(x.double(), [768]).float(), rtol=0, atol=1e-5
    )
