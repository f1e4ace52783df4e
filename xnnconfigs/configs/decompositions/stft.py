"""The short-time Fourier transform of a real signal, as a matmul with sines and cosines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.constants import contents
from xnnconfigs.configs.decompositions import planes
from xnnconfigs.configs.decompositions.planes import Planes

aten = torch.ops.aten
_SQUARES = (aten.pow.Tensor_Scalar, aten.square.default)
_LONGEST_WHOLE, _LONGEST_FOLDED = 400, 512  # A matmul's time grows with the window's square.


@dataclass(frozen=True)
class _Framing:
    """Each form of it gives [..., rows, frames]: the real parts, then the imaginary ones."""

    signal: Node
    window: torch.Tensor
    hop: int
    bins: int


@rewrite(aten.stft.default, *_SQUARES, *planes.ENDINGS, phase="decompose")
def stft(graph: GraphEditor, node: Node) -> Node | None:
    """Computes torch.stft as matmuls, for a constant window of up to 512 and real results.

        stft(x, window).abs()  ->  sqrt((frames @ cosines) ** 2 + (frames @ sines) ** 2)

    With a dynamic length, the window may be 400 long.
    If something else needs the complex result, the FFT stays and serves all readers.
    """
    if fx.dtype(node) != torch.float32 or not node.all_input_nodes:
        return None
    if power := match.power(node):
        return planes.energies(graph).get(power.base) if power.exponent == 2 else None
    if fx.op(node) is aten.stft.default:
        found = _transformed(graph, node)
    elif fx.op(node) in planes.ENDINGS:
        x = node.all_input_nodes[0]
        spectra = [n for n in planes.sources(x) if fx.op(n) is aten.stft.default]
        known = {n: _transformed(graph, n) for n in spectra if planes.ends_in_reals(n)}
        found = planes.of(graph, x, known) if any(known.values()) else None
    else:
        return None
    return planes.ending(graph, node, found) if found else None


def _transformed(graph: GraphEditor, node: Node) -> Planes | None:
    named = fx.arguments(node)
    signal, size = named["self"], named["n_fft"]
    if fx.dtype(signal) != torch.float32 or named["align_to_window"]:
        return None
    is_dynamic = fx.is_dynamic(fx.shape(signal)[-1])
    longest = _LONGEST_WHOLE if is_dynamic or size % 2 else _LONGEST_FOLDED
    if size > longest:
        raise Refusal(f"its window is longer than {longest}, where an FFT is faster", Cause.COST)
    bins = size if named["onesided"] is False else size // 2 + 1
    transform = _Framing(signal, _window(graph, node), named["hop_length"] or size // 4, bins)
    form = _convolved if is_dynamic else _folded if size > _LONGEST_WHOLE else _multiplied
    both = graph.once(("spectrum", node), lambda: form(graph, transform))
    starts = 0, fx.shape(both)[-2] // 2
    return Planes(*(graph.call(aten.slice.Tensor, both, -2, at, at + bins) for at in starts))


def _convolved(graph: GraphEditor, t: _Framing) -> Node:
    filters = graph.constant((_basis(t.bins, len(t.window)) * t.window).float()[:, None])
    channel = graph.call(aten.unsqueeze.default, t.signal, -2)
    return graph.call(aten.conv1d.default, channel, filters, None, [t.hop])


def _multiplied(graph: GraphEditor, t: _Framing) -> Node:
    frames = graph.call(aten.unfold.default, t.signal, -1, len(t.window), t.hop)
    return _product(graph, frames, _basis(t.bins, len(t.window)) * t.window)


def _folded(graph: GraphEditor, t: _Framing) -> Node:
    """Half the work: even bins see the sum of a frame's halves, and odd ones their difference."""
    call, half = graph.call, len(t.window) // 2
    frames = call(aten.unfold.default, t.signal, -1, 2 * half, t.hop)
    frames = call(aten.mul.Tensor, frames, graph.constant(t.window.float()))
    halves = [call(aten.slice.Tensor, frames, -1, at, at + half) for at in (0, half)]
    basis = _basis(t.bins + t.bins % 2, 2 * half)[:, :half]
    even = _product(graph, call(aten.add.Tensor, *halves), basis[0::2])
    odd = _product(graph, call(aten.sub.Tensor, *halves), basis[1::2])
    return call(aten.flatten.using_ints, call(aten.stack.default, [even, odd], -2), -3, -2)


def _product(graph: GraphEditor, frames: Node, basis: torch.Tensor) -> Node:
    spectra = graph.call(aten.linear.default, frames, graph.constant(basis.float()))
    return graph.call(aten.transpose.int, spectra, -1, -2)


def _window(graph: GraphEditor, node: Node) -> torch.Tensor:
    """In float64, as long as a frame."""
    named = fx.arguments(node)
    size, given = named["n_fft"], named["window"]
    window = contents(graph, given) if given else torch.ones(named["win_length"] or size)
    if window is None or window.is_complex():
        raise Refusal("its window is not a real constant")
    before = (size - len(window)) // 2
    window = F.pad(window.double(), (before, size - len(window) - before))
    return window / math.sqrt(size) if named["normalized"] else window


def _basis(bins: int, size: int) -> torch.Tensor:
    """A row of cosines for each frequency, and then one of sines."""
    turns = (torch.arange(bins)[:, None] * torch.arange(size) % size).double() / size
    angles = -2 * math.pi * turns
    basis = torch.cat([angles.cos(), angles.sin()])
    # The sign of a sine that should be 0 would turn a phase of pi into -pi.
    return basis.masked_fill(basis.abs() < 1e-12, 0)


# Cases.


@stft.cases
def _stft() -> Iterator[Case]:
    def power(x: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(x, 40, 16, window=torch.hann_window(40), return_complex=True)
        return spectrum[..., :-1].abs() ** 2

    def parts(x: torch.Tensor) -> list[torch.Tensor]:
        spectrum = torch.stft(x, 16, None, 11, normalized=True, onesided=False, return_complex=True)
        return [spectrum.real, spectrum.imag, torch.view_as_real(spectrum / 3)]

    def magnitude(x: torch.Tensor) -> torch.Tensor:
        return torch.stft(x, 32, 8, center=False, return_complex=True).abs()

    def wide(x: torch.Tensor) -> list[torch.Tensor]:
        window = torch.hann_window(400)
        usual = torch.stft(x, 512, 160, 400, window, normalized=True, return_complex=True)
        whole = torch.stft(x, 402, 201, normalized=True, onesided=False, return_complex=True)
        return [torch.view_as_real(usual), torch.view_as_real(whole)]

    yield Case(wide, randn(2, 900), nodes={"FullyConnected": 4}, traps=False)
    yield Case(power, randn(2, 200), nodes={"SquareRoot": 0}, traps=False)
    yield Case(parts, randn(90), nodes={"FullyConnected": 1}, traps=False)
    lengths = {1: Dim.DYNAMIC(min=64, max=400)}
    yield Case(magnitude, randn(2, 100), more=[randn(2, 333)], dynamic=lengths)
