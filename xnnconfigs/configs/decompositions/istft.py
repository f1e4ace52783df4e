"""The inverse short-time Fourier transform. torch's own decomposition has nodes for each frame."""

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.configs.decompositions.fourier import AxisTransform, transformed
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten

_MOST_OVERLAP = 64
_LONGEST_MATMUL = 128  # Its matrix takes 64 kB. The runtime's FFT kernel takes longer frames.
_BY_ROOT_OF_SIZE, _BY_SIZE = 1, 2  # The FFT kernel's codes for its scaling.


@rewrite(aten.istft.default, phase="decompose")
def istft(graph: GraphEditor, node: Node) -> Node | None:
    """Computes torch.istft of real signals as an irfft of all frames, and a few shifted sums.

    istft(z, window)  ->  overlap_add(irfft(z) * window) / overlap_add(window ** 2)
    """
    call, named = graph.call, fx.arguments(node)
    spectra, size = named["self"], named["n_fft"]
    hop = named["hop_length"] or size // 4
    is_plain = fx.dtype(node) == torch.float32 and fx.shape(spectra)[-2] == size // 2 + 1
    if not is_plain or fx.is_dynamic(fx.shape(spectra)[-1]) or size > _MOST_OVERLAP * hop:
        return None
    window = named["window"] or graph.constant(torch.ones(named["win_length"] or size))
    spare = size - fx.shape(window)[0]
    window = call(aten.constant_pad_nd.default, window, [spare // 2, spare - spare // 2])
    frames = _frames(graph, spectra, size, named["normalized"])
    count = fx.shape(frames)[-2]
    squares = call(aten.expand.default, call(aten.mul.Tensor, window, window), [count, size])
    start, length = size // 2 * named["center"], fx.shape(node)[-1]
    end = min(start + length, size + (count - 1) * hop)
    signal, envelope = (
        call(aten.slice.Tensor, _overlapped(graph, each, hop), -1, start, end)
        for each in (call(aten.mul.Tensor, frames, window), squares)
    )
    result = call(aten.div.Tensor, signal, envelope)
    return call(aten.constant_pad_nd.default, result, [0, start + length - end])


def _frames(graph: GraphEditor, spectra: Node, size: int, is_normalized: bool) -> Node:
    """Turns [..., frequencies, frames] into [..., frames, size]."""
    if size <= _LONGEST_MATMUL:
        step = AxisTransform(aten.fft_irfft.default, size, -2, "ortho" if is_normalized else None)
        return graph.call(aten.transpose.int, transformed(graph, spectra, step), -1, -2)
    rows = graph.call(aten.transpose.int, spectra, -1, -2)
    rows = graph.call(aten.clone.default, rows, memory_format=torch.contiguous_format)
    scaling = _BY_ROOT_OF_SIZE if is_normalized else _BY_SIZE
    return graph.call(aten._fft_c2r.default, rows, [len(fx.shape(rows)) - 1], scaling, size)


def _overlapped(graph: GraphEditor, frames: Node, hop: int) -> Node:
    """Adds up [..., frames, size], with each frame `hop` later than the one before."""
    call, size = graph.call, fx.shape(frames)[-1]
    starts, parts = range(0, size, hop), []
    for number, start in enumerate(starts):
        piece = call(aten.slice.Tensor, frames, -1, start, min(start + hop, size))
        padding = [0, hop - fx.shape(piece)[-1], number, len(starts) - 1 - number]
        parts.append(call(aten.constant_pad_nd.default, piece, padding))
    return call(aten.flatten.using_ints, reduce(partial(call, aten.add.Tensor), parts), -2, -1)


# Cases.


@istft.cases
def _istft() -> Iterator[Case]:
    hann, hamming = torch.hann_window(16), torch.hamming_window(12)

    def several(size: Tensor, phase: Tensor) -> list[Tensor]:
        z = torch.polar(size, phase)
        usual = torch.istft(z, 16, 4, window=hann, normalized=True, length=50)
        return [
            usual,
            torch.istft(z[0], 16, 5, 12, hamming),
            torch.istft(z, 16, center=False, length=99),
        ]

    def long(size: Tensor, phase: Tensor) -> Tensor:
        return torch.istft(torch.polar(size, phase), 1024, 256, window=torch.hann_window(1024))

    yield Case(several, (randn(3, 9, 20), randn(3, 9, 20)), traps=False)
    yield values_only(long, (randn(2, 513, 6), randn(2, 513, 6)))
