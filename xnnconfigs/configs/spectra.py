"""The short-time Fourier transform of a real signal, as a product with sines and cosines."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.configs.precomputing import contents

aten = torch.ops.aten
_LONGEST = 512  # The product's time and weights grow with its square.
_MOVES = (
    *(aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.permute.default),
    *(aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone.default, aten.alias.default, aten.contiguous.default),
)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_ENDINGS = (aten.abs.default, aten.view_as_real.default, aten.real.default, aten.imag.default)


@dataclass(frozen=True)
class _Planes:
    """A complex tensor as two real ones."""

    real: Node
    imaginary: Node


@rewrite(aten.stft.default, aten.pow.Tensor_Scalar, aten.square.default, *_ENDINGS)
def stft(graph: GraphEditor, node: Node) -> Node | None:
    """torch.stft with a constant window of up to 512, whose magnitude or parts are taken.

    The magnitude overflows from 1e19 on.
    """
    op, call = fx.op(node), graph.call
    if fx.dtype(node) != torch.float32 or not node.all_input_nodes:
        return None
    energies: dict[Node, Node] = graph.once("energies", dict)  # The square of each magnitude.
    if power := match.power(node):
        return energies.get(power.base) if power.exponent == 2 else None
    if op is aten.stft.default:
        planes = _transformed(graph, node)
    elif op in _ENDINGS:
        planes = _planes(graph, node.all_input_nodes[0])
    else:
        return None
    if not planes:
        return None
    if op in (aten.real.default, aten.imag.default):
        return planes.real if op is aten.real.default else planes.imaginary
    if op is not aten.abs.default:
        return call(aten.stack.default, [planes.real, planes.imaginary], -1)
    squares = (call(aten.mul.Tensor, part, part) for part in (planes.real, planes.imaginary))
    energy = call(aten.add.Tensor, *squares)
    magnitude = call(aten.sqrt.default, energy)
    energies[magnitude] = energy
    return magnitude


def _planes(graph: GraphEditor, x: Node) -> _Planes | None:
    if fx.dtype(x) != torch.complex64:
        return None
    if fx.op(x) is aten.stft.default:
        return _transformed(graph, x)
    is_scaling = fx.op(x) in _SCALINGS and _is_real(x.args[1])
    source = _planes(graph, x.all_input_nodes[0]) if is_scaling or fx.op(x) in _MOVES else None
    if not source:
        return None
    parts = (source.real, source.imaginary)
    return _Planes(*(graph.call(fx.op(x), part, *x.args[1:], **x.kwargs) for part in parts))


def _is_real(operand: object) -> bool:
    if isinstance(operand, Node):
        return fx.dtype(operand) == torch.float32
    return isinstance(operand, int | float)


def _transformed(graph: GraphEditor, node: Node) -> _Planes | None:
    named, call = fx.arguments(node), graph.call
    signal, size = named["self"], named["n_fft"]
    hop = named["hop_length"] or size // 4
    if fx.dtype(signal) != torch.float32 or named["align_to_window"]:
        return None
    if size > _LONGEST:
        raise Refusal(f"its window is longer than {_LONGEST}, where an FFT is faster", Cause.COST)
    basis = graph.once(("basis", node), lambda: _basis(graph, node))
    if fx.is_dynamic(fx.shape(signal)[-1]):
        filters = graph.once(("filters", node), lambda: graph.constant(basis[:, None]))
        both = call(
            aten.conv1d.default, call(aten.unsqueeze.default, signal, -2), filters, None, [hop]
        )
    else:
        rows = graph.once(("rows", node), lambda: graph.constant(basis))
        frames = call(aten.unfold.default, signal, -1, size, hop)
        both = call(aten.transpose.int, call(aten.linear.default, frames, rows), -1, -2)
    bins = len(basis) // 2
    return _Planes(*(call(aten.slice.Tensor, both, -2, at, at + bins) for at in (0, bins)))


def _basis(graph: GraphEditor, node: Node) -> torch.Tensor:
    """A row of cosines for each frequency, and then one of sines, under the window."""
    named = fx.arguments(node)
    size = named["n_fft"]
    window = (
        contents(graph, named["window"])
        if named["window"]
        else torch.ones(named["win_length"] or size)
    )
    if window is None or window.is_complex():
        raise Refusal("its window is not a real constant")
    before = (size - len(window)) // 2
    window = F.pad(window.double(), (before, size - len(window) - before))
    if named["normalized"]:
        window = window / math.sqrt(size)
    bins = size if named["onesided"] is False else size // 2 + 1
    turns = (torch.arange(bins)[:, None] * torch.arange(size) % size).double() / size
    angles = -2 * math.pi * turns
    return (torch.cat([angles.cos(), angles.sin()]) * window).float()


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

    yield Case(power, randn(2, 200), nodes={"SquareRoot": 0}, traps=False)
    yield Case(parts, randn(90), nodes={"FullyConnected": 1}, traps=False)
    lengths = {1: Dim.DYNAMIC(min=64, max=400)}
    yield Case(magnitude, randn(2, 100), more=[randn(2, 333)], dynamic=lengths)
