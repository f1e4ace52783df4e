"""Formats, transforms and samples, without a lowering."""

import pytest
import torch
from torch import randn

from xnnconfigs import Transform
from xnnconfigs.configs.techniques.gptq import ErrorFeedback
from xnnconfigs.core.split import held_out
from xnnconfigs.quantization import formats, rounding
from xnnconfigs.quantization.calibration.hessian import HessianSums
from xnnconfigs.quantization.technique import Block

INTEGERS = (formats.INT4, formats.INT4_G128, formats.INT4_G32, formats.INT8)


def restored(integers, scales):
    return (integers.unflatten(1, (scales.shape[1], -1)) * scales[..., None].float()).flatten(1)


def test_a_format_knows_its_size_and_what_fits():
    assert [each.size(2, 128) for each in INTEGERS] == [136, 132, 144, 264]
    assert [each.fits(96) for each in INTEGERS] == [True, False, True, True]


def test_a_transform_changes_no_product():
    blocks, across = (torch.linalg.qr(randn(n, n)).Q for n in (4, 3))
    x, weight, kept = randn(5, 12), randn(7, 12), torch.tensor([2, 9])
    change = Transform(torch.rand(12) + 0.5, blocks, across, kept)
    got = change.of_rows(x) @ change.of_weight(weight).T + x[:, kept] @ weight[:, kept].T
    torch.testing.assert_close(got, x @ weight.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", INTEGERS)
def test_error_feedback_beats_the_nearest_and_keeps_a_row_of_zeros(format):
    x, weight = randn(512, 8) @ randn(8, 128) + 0.1 * randn(512, 128), randn(16, 128)
    weight[3] = 0
    block = Block("layer", weight, format, x.T @ x, len(x))
    nearest = restored(rounding.nearest(weight, block.scales(), format), block.scales())
    mended = restored(*ErrorFeedback().round(block))
    assert (x @ (mended - weight).T).norm() < 0.5 * (x @ (nearest - weight).T).norm()
    assert not mended[3].any()


def test_error_feedback_and_drift_reach_across_panels():
    """Each input has a twin 550 columns on, so only a far column can make up for it."""
    half = randn(4000, 550)
    x, weight = torch.cat([half, half + 0.05 * randn(4000, 550)], 1), randn(16, 1100)
    wanted, hessians = 1.2 * x @ weight.T, HessianSums(1100)
    hessians.add(x, 1.2 * x)

    def error(drift, wanted):
        block = Block("w", weight, formats.INT4, hessians.hessian, len(x), drift)
        return (x @ restored(*ErrorFeedback().round(block)).T - wanted).norm()

    scales = Block("w", weight, formats.INT4).scales()
    nearest = restored(rounding.nearest(weight, scales, formats.INT4), scales)
    assert error(None, x @ weight.T) < 0.85 * (x @ (nearest - weight).T).norm()
    assert error(hessians.drift(weight, slice(None), None), wanted) < 0.8 * error(None, wanted)


@pytest.mark.parametrize("outputs", [5, 700])
def test_moments_are_the_sums_that_a_block_promises(outputs):
    x, weight, hessians = randn(90, 600), randn(outputs, 600), HessianSums(600)
    exact = x + 0.1 * randn(90, 600)
    for part in (slice(0, 30), slice(30, 90)):
        hessians.add(x[part], exact[part])
    torch.testing.assert_close(hessians.hessian, x.T @ x, rtol=1e-4, atol=1e-3)
    drift = hessians.drift(weight, slice(None), None)
    torch.testing.assert_close(drift, ((exact - x) @ weight.T).T @ x, rtol=1e-4, atol=1e-3)


def test_held_out_samples_are_spread_unless_they_must_stay_in_order():
    spread = held_out(16)
    assert [at // 4 for at in spread] == [0, 1, 2, 3] and len({at % 4 for at in spread}) == 4
    assert held_out(16, in_order=True) == [12, 13, 14, 15] and held_out(1) == []
