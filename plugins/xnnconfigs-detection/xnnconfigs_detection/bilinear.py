"""Bilinear sampling of a table of pixels."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Line:
    """One of the two rows, or columns, around each sample."""

    offset: Tensor  # Among the table's pixels.
    share: Tensor


def lines_around(place: Tensor, last: int, stride: int) -> list[Line]:
    """Returns the two lines around places that lie from 0 to `last`."""
    lower = place.floor()
    number, share = lower.long().clamp(0, last), place - lower
    return [Line(number * stride, 1 - share), Line((number + 1).clamp(max=last) * stride, share)]


def sampled(pixels: Tensor, start: Tensor, rows: list[Line], columns: list[Line]) -> Tensor:
    """Returns [samples, channels]. An offset past the table reads its last pixel."""
    terms = []
    for row in rows:
        for column in columns:
            at = (start + row.offset + column.offset).flatten().clamp(max=pixels.shape[0] - 1)
            share = (row.share * column.share).flatten().unsqueeze(1)
            terms.append(pixels.index_select(0, at) * share)
    return sum(terms[1:], terms[0])
