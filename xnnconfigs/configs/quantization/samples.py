"""For the cases. Weights and inputs lie on each format's grid, so nothing is rounded."""

import torch
from torch import nn, randn


def linear_on_grid(most: int) -> tuple[nn.Linear, torch.Tensor]:
    layer = nn.Linear(64, 8)
    layer.weight.data = (randn(8, 64) * 2).round().clamp(-7, 7) / 64
    layer.weight.data[:, 2::32] = most / 64
    x = (randn(16, 64) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    return layer, x
