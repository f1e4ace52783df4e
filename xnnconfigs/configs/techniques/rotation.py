"""Rotations, which spread each outlier over many channels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from xnnconfigs import Activation, Case, Technique, Transform, technique
from xnnconfigs.configs.samples import Net

_STREAM_BLOCK = 64
_BLOCK, _LEAST_BLOCK = 32, 8
_FLOAT_COST = 4  # Of a multiply-add in float32, beside one in 8 bits.
_LEAST_GAIN, _GAIN_FOR_COST = 1.1, 2.0
_NEGLIGIBLE = 1e-3  # Of the output's power.
_LEAST_ROWS = 16
_FLOOR = 0.1  # A quiet channel counts as this share of the median, since it may wake up.


class Rotation(Technique):
    """Rotates channels before they are quantized, as in QuaRot. It needs samples.

    One scale then fits a whole row. A residual stream with RMS norms gets one rotation, which is
    folded into the weights. Any other input is balanced, and gets a block Hadamard transform in
    front of its linears where that pays.
    """

    def transform(self, activation: Activation) -> Transform | None:
        channels = activation.channels
        if activation.kind == "stream":
            block = math.gcd(channels, _STREAM_BLOCK)
            across = _orthogonal(channels // block) if block < channels else None
            return Transform(blocks=_hadamard(block), across=across) if block > 1 else None
        block = math.gcd(channels, _BLOCK)
        if activation.is_example or block < _LEAST_BLOCK or len(activation.rows) < _LEAST_ROWS:
            return None
        before = activation.error(activation.transform)
        mixed = replace(activation.transform, blocks=_hadamard(block))
        balanced = activation.tempered(replace(mixed, divisors=_balance(activation)))
        best = min((balanced, mixed), key=activation.error)
        cost = _FLOAT_COST * block / activation.outputs  # As a share of its linears' own.
        pays = before > activation.error(best) * (_LEAST_GAIN + _GAIN_FOR_COST * cost)
        return best if pays and before > _NEGLIGIBLE else None


rotation = technique(name="rotation", requires=["rotated_channels"])(Rotation)


def _balance(activation: Activation) -> Tensor:
    """Gives each channel and the weights that read it the same size."""
    inputs, weights = (
        squares + _FLOOR * squares.median() + 1e-12 * squares.max() + 1e-30
        for squares in (activation.mean_squares, activation.column_squares)
    )
    divisors = inputs**0.25 / weights**0.25
    return divisors / divisors.median()


def _hadamard(size: int) -> Tensor:
    """With random signs, or an offset that all channels share would gather in the first."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix * signs / size**0.5


def _orthogonal(size: int) -> Tensor:
    if size & (size - 1) == 0:
        return _hadamard(size)
    noise = torch.randn(size, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return torch.linalg.qr(noise).Q.float()


# Cases.


def _block(m: Any, x: Tensor) -> Tensor:
    return x + m.down(m.up(m.norm(x)).tanh())


@rotation.cases
def _rotation() -> Iterator[Case]:
    block = Net(_block, norm=nn.RMSNorm(96), up=nn.Linear(96, 32), down=nn.Linear(32, 96))
    x, *samples = torch.randn(5, 24, 96)
    yield Case(block, x, options={"quantize": "int8", "calibration": samples}, max_loss=1e-4)
