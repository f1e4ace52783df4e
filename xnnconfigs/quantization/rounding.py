"""Rounds a matrix to 8 bits per channel, or to 4 bits in groups, with the scales of least error."""

from dataclasses import dataclass

import torch

from xnnconfigs.core.widened import plain, rows_per_block

GROUP_SIZE = 32
"""XNNPACK's groups hold a multiple of this many weights."""
LIMITS = {4: (-8, 7), 8: (-127, 127)}
# Each is tried as a share of the scale that clips nothing.
_CANDIDATES = {4: (1.0, 1.08, 1.04, 0.97, 0.94, 0.91, 0.88, 0.84, 0.79), 8: (1.0, 0.94)}
_LEAST_SCALE = 1e-30
_FLOOR = 0.02  # A channel that the samples left quiet still counts as this share of the median.


@dataclass(frozen=True, eq=False)
class Rounded:
    values: torch.Tensor  # int8; with 4 bits, uint8 as `packed` gives.
    scales: torch.Tensor  # [rows, groups]; with 4 bits, bfloat16, as XNNPACK stores them.
    bits: int

    @classmethod
    def empty(cls, rows: int, columns: int, bits: int) -> "Rounded":
        if bits == 8:
            return cls(torch.empty(rows, columns, dtype=torch.int8), torch.empty(rows, 1), bits)
        values = torch.empty(rows, columns // 2, dtype=torch.uint8)
        return cls(values, torch.empty(rows, columns // GROUP_SIZE, dtype=torch.bfloat16), bits)

    def fill(self, start: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        rows = slice(start, start + len(integers))
        self.values[rows] = packed(integers) if self.bits == 4 else integers
        self.scales[rows] = scales


def stored_bytes(matrix: torch.Tensor, bits: int) -> int:
    if bits == 8:
        return matrix.numel() + 4 * len(matrix)
    return matrix.numel() // 2 + 2 * matrix.numel() // GROUP_SIZE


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
    return ((x / step).round().add(zero).clamp(0, 255) - zero) * step


def rounded(
    matrix: torch.Tensor,
    bits: int,
    mean_squares: torch.Tensor | None = None,
    factors: torch.Tensor | None = None,
) -> Rounded:
    """`matrix * factors`, for inputs with these mean squares. It works on a few rows at a time."""
    result, step = (
        Rounded.empty(len(matrix), matrix.shape[1], bits),
        rows_per_block(matrix.shape[1]),
    )
    for start in range(0, len(matrix), step):
        block = plain(matrix[start : start + step]).float().contiguous()
        if factors is not None:
            block = block * factors
        scales = best_scales(block, bits, mean_squares)
        groups = block.unflatten(1, (scales.shape[1], -1)) / scales[..., None]
        result.fill(start, groups.round_().clamp_(*LIMITS[bits]).flatten(1), scales)
    return result


def best_scales(block: torch.Tensor, bits: int, mean_squares: torch.Tensor | None) -> torch.Tensor:
    """For each group, the scale whose rounding changes the layer's output least."""
    least, most = LIMITS[bits]
    width = GROUP_SIZE if bits == 4 else block.shape[1]
    groups = block.unflatten(1, (-1, width))
    if mean_squares is None:  # Unweighted, the search would clip the largest weights too much.
        emphasis = (groups.square() + groups.square().mean((1, 2), True)).sqrt_()
    else:
        emphasis = _floored(mean_squares).sqrt().unflatten(0, (-1, width))
    unclipped = torch.maximum(groups.amax(-1) / most, groups.amin(-1) / least)
    best = least_error = torch.full_like(unclipped, torch.inf)
    steps, integers = torch.empty_like(groups), torch.empty_like(groups)
    for share in _CANDIDATES[bits]:
        scales = (unclipped * share).clamp_(min=_LEAST_SCALE)
        if bits == 4:
            scales = scales.bfloat16().float()
        torch.mul(groups, scales.reciprocal()[..., None], out=steps)
        torch.round(steps, out=integers).clamp_(least, most)
        error = torch.linalg.vector_norm(steps.sub_(integers).mul_(emphasis), dim=-1) * scales
        error = error.nan_to_num(torch.finfo(torch.float32).max)
        best, least_error = scales.where(error < least_error, best), error.minimum(least_error)
    return best


def _floored(mean_squares: torch.Tensor) -> torch.Tensor:
    floored = mean_squares + _FLOOR * mean_squares.median() + 1e-9 * mean_squares.max()
    return floored / floored.max() if floored.any() else torch.ones_like(floored)
