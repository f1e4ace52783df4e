import math

import pytest
import torch
from torch import randn

from xnnconfigs import Case
from xnnconfigs.testing import check

GAIN, COS, SIN = randn(8), randn(5, 8), randn(5, 8)
SIGNS = torch.tensor([-1.0] * 4 + [1.0] * 4)


def by_halves(x):
    a, b = x.split(4, -1)
    return torch.cat([a * COS[:, :4] - b * SIN[:, :4], SIN[:, :4] * a + b * COS[:, :4]], -1)


def by_pairs(x, second=1, dim=-1):
    a, b = x.reshape(2, 5, 4, 2).unbind(-1)[0], x.unflatten(-1, (4, 2))[..., second]
    cos, sin = COS[:, :4], SIN[:, :4]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim).flatten(2)


FUSED = {
    "spelled_rms_norm": [
        lambda x: GAIN * x * torch.rsqrt(x.square().sum(-1, True) / 8 + 1e-6),
        lambda x: x * (GAIN / (1e-6 + (x * x).mean(-1)).sqrt()[..., None]),
        lambda x: x * 8**0.5 / (x.norm(dim=-1, keepdim=True) ** 2 + 1e-6).sqrt(),
        lambda x: (h := x * GAIN) * (h.pow(2).mean(2, True) + torch.tensor(1e-6)).pow(-0.5),
    ],
    "spelled_gelu": [
        lambda x: 0.5 * x + 0.5 * x * torch.erf(x * 0.5**0.5),
        lambda x: x * torch.erfc(-x / torch.tensor(2.0).sqrt()) / 2,
        lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)),
    ],
    "rope": [
        by_halves,
        lambda x: x * COS - torch.concat([x[..., -4:], -x[..., :-4]], 2) * SIN,
        lambda x: torch.addcmul(x * COS, x.roll(4, -1), SIGNS * SIN),
        by_pairs,
        lambda x: x * COS + torch.stack([-x[..., 1::2], x[..., ::2]], -1).view(x.shape) * SIN,
    ],
}
NEAR_MISSES = {
    "not fused as RMS norm: the mean is over axis 1": (
        lambda x: x * torch.rsqrt(x.pow(2).mean(1, True) + 1e-6)
    ),
    "not fused as GELU: its gate takes 0.7 * x**1": lambda x: x * (1 + torch.erf(0.7 * x)) / 2,
    "not fused as RoPE: its tables differ in shape": (
        lambda x: x * COS + torch.cat([-x[..., 4:], x[..., :4]], -1) * SIN[0]
    ),
    "not fused as attention: the softmax is over axis 1": lambda x: (x @ x.mT).softmax(1) @ x,
}


def report_of(functions):
    def model(*inputs):
        return [function(x) for function, x in zip(functions, inputs, strict=True)]

    inputs = tuple(randn(2, 5, 8) for _ in functions)
    return check(Case(model, inputs, delegates=None, may_stay=None), flow="lower").report


@pytest.mark.parametrize("config", FUSED)
def test_ordinary_spellings_fuse(config):
    assert report_of(FUSED[config]).fired[config] == len(FUSED[config])


def test_a_near_miss_gives_its_reason():
    report = report_of(NEAR_MISSES.values())
    assert [reason for reason in NEAR_MISSES if reason not in str(report)] == []
    assert not any(report.fired[config] for config in (*FUSED, "attention"))


def test_lookalikes_are_left_alone():
    report = report_of(
        [
            lambda x: x * torch.rsqrt((x + 1).pow(2).mean(-1, True) + 1e-6),
            lambda x: x * x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6),
            lambda x: x * torch.rsqrt(x.abs().pow(3).mean(-1, True) + 1e-6),
            lambda x: x * torch.sigmoid(1.702 * x),
            lambda x: x * COS + torch.cat([-x[..., :4], x[..., 4:]], -1) * SIN,
            lambda x: x * COS + x.roll(3, -1) * SIN,
            lambda x: torch.addcmul(x * COS, x.roll(4, -1), SIN, value=2),
            lambda x: by_pairs(x, second=-2),
            lambda x: by_pairs(x, dim=-2),
            lambda x: x * COS + torch.cat([-x[..., 1::2], x[..., ::2]], -1) * SIN,
            lambda x: x * COS + torch.stack([-x[..., 4:], x[..., :4]], -1).flatten(2) * SIN,
        ]
    )
    assert not any(report.fired[config] for config in FUSED)
