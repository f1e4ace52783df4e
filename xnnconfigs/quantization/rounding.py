"""Rounds a matrix to a format's integers, with the scales of least error."""

from dataclasses import dataclass

import torch

from xnnconfigs.core.widened import rows_per_block
from xnnconfigs.quantization.formats import Format

# Each is tried as a share of the scale that clips nothing.
_GROUP_SHARES = (1.0, 1.08, 1.04, 0.97, 0.94, 0.91, 0.88, 0.84, 0.79)
_ROW_SHARES = {4: (1.0, 0.88, 0.78, 0.69, 0.61, 0.53, 0.45, 0.36), 8: (1.0, 0.94)}
_LEAST_SCALE = 1e-30
_FLOOR = 0.02  # A channel that the samples left quiet still counts as this share of the median.


@dataclass(frozen=True, eq=False)
class Rounded:
    values: torch.Tensor  # int8; with 4 bits, uint8 as `packed` gives.
    scales: torch.Tensor  # [rows, groups], in the dtype in which XNNPACK stores them.
    bits: int

    @classmethod
    def empty(cls, rows: int, columns: int, format: Format) -> "Rounded":
        dtype = torch.uint8 if format.bits == 4 else torch.int8
        values = torch.empty(rows, columns * format.bits // 8, dtype=dtype)
        scales = torch.empty(rows, format.groups(columns), dtype=format.scale_dtype)
        return cls(values, scales, format.bits)

    def fill(self, start: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        rows = slice(start, start + len(integers))
        self.values[rows] = packed(integers) if self.bits == 4 else integers
        self.scales[rows] = scales


def packed(integers: torch.Tensor) -> torch.Tensor:
    """Two values from -8 to 7 in each byte, the first in the low half, as XNNPACK reads them."""
    halves = integers.float() + 8
    return (halves[:, ::2] + halves[:, 1::2] * 16).to(torch.uint8)


def dequantized(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if values.dtype == torch.uint8:
        wide = values.to(torch.int16)  # Each half goes to a byte of its own.
        values = ((wide | wide << 4) & 0x0F0F).view(torch.int8) - 8
    groups = values.unflatten(1, (scales.shape[1], -1)).float()
    return groups.mul_(scales.float()[..., None]).flatten(1)


def quantized_matmul(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`. The weight is never whole in float32."""
    step = rows_per_block(x.shape[-1])
    blocks = zip(values.split(step), scales.split(step), strict=True)
    return torch.cat([x.float() @ dequantized(*block).t() for block in blocks], -1)


def rounded_rows(x: torch.Tensor) -> torch.Tensor:
    """What XNNPACK makes of a linear's input: 256 levels over the range of each row."""
    if not x.numel():
        return x
    least, most = x.float().amin(-1, True).clamp(max=0), x.float().amax(-1, True).clamp(min=0)
    step = ((most - least) / 255).clamp(min=_LEAST_SCALE)
    zero = (-least / step).round()
    return (x / step).round_().clamp_(-zero, 255 - zero).mul_(step)


def nearest(block: torch.Tensor, scales: torch.Tensor, format: Format) -> torch.Tensor:
    groups = block.unflatten(1, (scales.shape[1], -1)) / scales[..., None]
    return groups.round_().clamp_(*format.limits).flatten(1)


def best_scales(
    matrix: torch.Tensor, format: Format, mean_squares: torch.Tensor | None
) -> torch.Tensor:
    """For each group, the scale whose rounding changes the layer's output least."""
    blocks = matrix.split(rows_per_block(4 * matrix.shape[1]))
    emphasis = None if mean_squares is None else _floored(mean_squares).sqrt()
    return torch.cat([_best_scales(block, format, emphasis) for block in blocks])


def _best_scales(
    block: torch.Tensor, format: Format, emphasis: torch.Tensor | None
) -> torch.Tensor:
    least, most = format.limits
    groups = block.unflatten(1, (format.groups(block.shape[1]), -1))
    if emphasis is None:  # Unweighted, the search would clip the largest weights too much.
        emphasis = (groups.square() + groups.square().mean((1, 2), True)).sqrt_()
    else:
        emphasis = emphasis.view(groups.shape[1:])
    unclipped = torch.maximum(groups.amax(-1) / most, groups.amin(-1) / least)
    best = least_error = torch.full_like(unclipped, torch.inf)
    steps, integers = torch.empty_like(groups), torch.empty_like(groups)
    for share in _GROUP_SHARES if format.group_size else _ROW_SHARES[format.bits]:
        scales = (unclipped * share).clamp_(min=_LEAST_SCALE).to(format.scale_dtype).float()
        torch.mul(groups, scales.reciprocal()[..., None], out=steps)
        torch.round(steps, out=integers).clamp_(least, most)
        error = torch.linalg.vector_norm(steps.sub_(integers).mul_(emphasis), dim=-1) * scales
        error = error.nan_to_num(torch.finfo(torch.float32).max)
        best, least_error = scales.where(error < least_error, best), error.minimum(least_error)
    return best


def _floored(mean_squares: torch.Tensor) -> torch.Tensor:
    floored = mean_squares + _FLOOR * mean_squares.median() + 1e-9 * mean_squares.max()
    return floored / floored.max() if floored.any() else torch.ones_like(floored)
