"""roi_align."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

import xnnconfigs
from xnnconfigs import Case, GraphEditor, fx
from xnnconfigs_detection.bilinear import Line, lines_around, sampled

_OUTSIDE = 2**40
_SAMPLES_NEAR_A_PIXEL = 6  # An adaptive grid's are over half a pixel apart.


@dataclass(frozen=True)
class _Axis:
    """The bins of each region along the height or the width."""

    starts: Tensor  # [regions, bins, 1]
    length: Tensor  # [regions, 1, 1]
    size: int  # Of the image.

    @classmethod
    def of(cls, low: Tensor, high: Tensor, bins: int, size: int, is_aligned: bool) -> "_Axis":
        extent = high - low if is_aligned else (high - low).clamp(min=1)
        length = (extent / bins)[:, None, None]
        return cls(low[:, None, None] + torch.arange(bins)[:, None] * length, length, size)

    def holds(self, places: Tensor) -> Tensor:
        return (places >= -1) & (places <= self.size)

    def lines(self, count: int, stride: int) -> list[Line]:
        """Returns the lines around `count` samples in each bin, as [regions, bins, count]."""
        places = self.starts + (torch.arange(count) + 0.5) * self.length / count
        found = lines_around(places.clamp(min=0).clamp_max(self.size - 1), self.size - 1, stride)
        return [Line(x.offset.where(self.holds(places), _OUTSIDE), x.share) for x in found]

    def weights(self) -> Tensor:
        """Returns each line's share of each bin, for as many samples as the bin is long."""
        count = self.length.ceil()[..., None]
        gap = (self.length[..., None] / count.clamp(min=1)).clamp(min=1e-20)
        lines, starts = torch.arange(self.size)[:, None], self.starts[..., None]
        first = ((lines - 1 - starts) / gap - 0.5).floor().clamp(min=0)
        numbers = first + torch.arange(_SAMPLES_NEAR_A_PIXEL)
        places = starts + (numbers + 0.5) * gap
        shares = (1 - (places.clamp(min=0).clamp_max(self.size - 1) - lines).abs()).clamp(min=0)
        counts = (numbers < count) & self.holds(places)
        return (shares * counts).sum(-1) / count[..., 0].clamp(min=1)


def _roi_align(
    x: Tensor, regions: Tensor, scale: float, high: int, wide: int, count: int, is_aligned: bool
) -> Tensor:
    _, channels, height, width = x.shape
    left, top, right, bottom = (
        regions[:, at].float() * scale - is_aligned / 2 for at in range(1, 5)
    )
    down = _Axis.of(top, bottom, high, height, is_aligned)
    across = _Axis.of(left, right, wide, width, is_aligned)
    images = regions[:, 0].long()
    if count <= 0:
        return _adaptive(x.float(), images, down.weights(), across.weights()).to(x.dtype)
    pixels = F.pad(x.float().permute(0, 2, 3, 1).reshape(-1, channels), (0, 0, 0, 1))
    rows = [
        Line(*(t[:, :, None, :, None] for t in (n.offset, n.share)))
        for n in down.lines(count, width)
    ]
    columns = [
        Line(*(t[:, None, :, None] for t in (n.offset, n.share))) for n in across.lines(count, 1)
    ]
    samples = sampled(pixels, (images * height * width).view(-1, 1, 1, 1, 1), rows, columns)
    means = samples.view(-1, count * count, channels).mean(1)
    return means.view(-1, high, wide, channels).permute(0, 3, 1, 2).to(x.dtype)


def _adaptive(x: Tensor, images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """A weight of 0 would not stop a NaN, so those are counted apart, in further channels."""
    batch, channels, height, width = x.shape
    is_finite = x.abs() < torch.inf
    both = torch.cat([x.where(is_finite, 0), (~is_finite).float()], 1)
    own = (images[:, None] == torch.arange(batch)).float()
    rows = (down[:, :, None] * own[:, None, :, None]).flatten(2)
    lines = rows @ both.permute(0, 2, 3, 1).reshape(batch * height, -1)
    bins = (across[:, None] @ lines.unflatten(2, (width, 2 * channels))).permute(0, 3, 1, 2)
    return bins[:, :channels].masked_fill(bins[:, channels:] > 0, torch.nan)


@xnnconfigs.rewrite(name="detection.roi_align", phase="expose")
def roi_align(graph: GraphEditor, node: Node) -> Node | None:
    """Computes torchvision's roi_align from lookups of whole pixels, for any number of regions."""
    if str(fx.op(node)) != "torchvision.roi_align.default":
        return None
    return graph.trace(_roi_align, *node.args)


@roi_align.cases
def _cases() -> Iterator[Case]:
    from torchvision import ops

    def several(x: Tensor, regions: Tensor) -> list[Tensor]:
        settings = [(2, False), (1, True), (0, True), (-1, False)]
        return [ops.roi_align(x, regions, (2, 3), 0.5, *each) for each in settings]

    def regions(count: int) -> Tensor:
        """Some reach beyond the image."""
        corners = torch.rand(count, 2) * 24 - 8
        ends = corners + torch.rand(count, 2) * 30
        return torch.cat([torch.randint(2, (count, 1)), corners, ends], 1)

    first, *more = ((torch.randn(2, 3, 9, 11), regions(count)) for count in (5, 40, 1, 0))
    dynamic = [None, {0: torch.export.Dim("regions", max=40)}]
    yield Case(several, first, more=more, dynamic=dynamic, may_stay=None, delegates=None)
