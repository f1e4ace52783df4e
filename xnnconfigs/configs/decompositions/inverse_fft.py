"""Fourier transforms along one axis that the runtime's kernels do not take, or take slowly."""

from collections.abc import Iterator

import torch
from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.configs.decompositions import planes
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten
_REAL = (aten.fft_irfft.default, aten.fft_rfft.default)
_COMPLEX = (aten.fft_ifft.default, aten.fft_fft.default)
_LONGEST_REAL, _LONGEST_COMPLEX = 512, 2048  # A matmul's time grows with the length's square.


@rewrite(*_REAL, *_COMPLEX, phase="decompose")
def fourier_transforms(graph: GraphEditor, node: Node) -> Node | None:
    """irfft of up to 512 points, and fft and ifft of up to 2,048, as a matmul along any axis.

        irfft(z, dim=1)  ->  [z.real, z.imag] @ [cosines, sines], along that axis

    Another irfft or rfft gets its axis moved to the end, since the kernels work only there.
    """
    x, count, dim, norm = fx.arguments(node).values()
    is_last = dim % len(fx.shape(x)) == len(fx.shape(x)) - 1
    lengths = fx.shape(x)[dim], fx.shape(node)[dim]
    longest = _LONGEST_COMPLEX if fx.op(node) in _COMPLEX else _LONGEST_REAL
    is_short = not any(map(fx.is_dynamic, lengths)) and max(lengths) <= longest
    is_single = fx.dtype(x) in (torch.complex64, torch.float32)
    if is_short and is_single and fx.op(node) is not aten.fft_rfft.default:
        return _as_matmul(graph, node)
    if fx.op(node) in _COMPLEX:
        reason = (
            f"the runtime has no complex FFT, and a matmul serves {longest} points in complex64"
        )
        raise Refusal(reason, Cause.COST)
    if is_last:
        return None
    turned = graph.call(aten.transpose.int, x, dim, -1)
    turned = graph.call(aten.clone.default, turned, memory_format=torch.contiguous_format)
    result = graph.call(fx.op(node), turned, count, -1, norm)
    result = graph.call(aten.transpose.int, result, dim, -1)
    return graph.call(aten.clone.default, result, memory_format=torch.contiguous_format)


def _as_matmul(graph: GraphEditor, node: Node) -> Node:
    call, (x, count, dim, norm) = graph.call, fx.arguments(node).values()
    parts, units = [x], torch.eye(fx.shape(x)[dim], dtype=torch.complex128)
    if fx.dtype(x) == torch.complex64:
        found = planes.of(graph, x, {})
        parts, units = [found.real, found.imaginary], torch.cat([units, units * 1j])
    rows = call(aten.cat.default, [call(aten.transpose.int, part, dim, -1) for part in parts], -1)

    def times(answers: Tensor) -> Node:
        product = call(aten.linear.default, rows, graph.constant(answers.T.float()))
        return call(aten.transpose.int, product, dim, -1)

    answers = fx.op(node)(units, count, -1, norm)  # The transform is linear in both parts.
    if not answers.is_complex():
        return times(answers)
    return call(aten.complex.default, times(answers.real), times(answers.imag))


# Cases.


@fourier_transforms.cases
def _fourier_transforms() -> Iterator[Case]:
    def short(size: Tensor, phase: Tensor) -> list[Tensor]:
        z = torch.polar(size.exp(), phase)
        reals = [torch.fft.irfft(z, dim=1), torch.fft.irfft(z, 11, 0, "ortho")]
        return [*reals, torch.fft.ifft(z, dim=1).imag, torch.fft.fft(size, 4, 1).real]

    def long(x: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(x, dim=0) * 2, dim=0)

    yield Case(short, (randn(2, 9, 4), randn(2, 9, 4)), traps=False)
    yield values_only(long, randn(1024, 3))
