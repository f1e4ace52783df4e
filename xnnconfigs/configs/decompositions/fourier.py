"""Fourier transforms that the runtime's kernels do not take, or take slowly."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.configs.decompositions import planes
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten

_FFT, _IFFT = aten.fft_fft.default, aten.fft_ifft.default
_RFFT, _IRFFT = aten.fft_rfft.default, aten.fft_irfft.default
_ALONG_ONE_AXIS = (_FFT, _IFFT, _RFFT, _IRFFT, aten.fft_hfft.default, aten.fft_ihfft.default)
# For each transform over several axes, those along its last axis and along the others.
_ALONG_SEVERAL = {
    **dict.fromkeys((aten.fft_fft2.default, aten.fft_fftn.default), (_FFT, _FFT)),
    **dict.fromkeys((aten.fft_ifft2.default, aten.fft_ifftn.default), (_IFFT, _IFFT)),
    **dict.fromkeys((aten.fft_rfft2.default, aten.fft_rfftn.default), (_RFFT, _FFT)),
    **dict.fromkeys((aten.fft_irfft2.default, aten.fft_irfftn.default), (_IRFFT, _IFFT)),
}
_LONGEST_REAL, _LONGEST_COMPLEX = 512, 2048  # A matmul's time grows with the length's square.
_SINGLE = (torch.complex64, torch.float32)


@dataclass(frozen=True)
class AxisTransform:
    """A transform along one axis."""

    op: OpOverload
    count: int | None
    dim: int
    norm: str | None

    def fits_a_matmul(self, x: Node) -> bool:
        lengths = [fx.shape(x)[self.dim], self.count or 0]
        if isinstance(self.count, Node) or fx.is_dynamic(lengths[0]) or fx.dtype(x) not in _SINGLE:
            return False
        if self.op is _IRFFT and not self.count:
            lengths.append(2 * lengths[0] - 2)
        return max(lengths) <= (_LONGEST_REAL if self.op in (_RFFT, _IRFFT) else _LONGEST_COMPLEX)


@rewrite(*_ALONG_ONE_AXIS, *_ALONG_SEVERAL, phase="decompose")
def fourier_transforms(graph: GraphEditor, node: Node) -> Node | None:
    """Computes a Fourier transform of fixed lengths as a matmul along each of its axes.

        irfft(z, dim=1)  ->  [z.real, z.imag] @ [cosines, sines], along that axis

    A real axis may have 512 points, and a complex one 2,048. A longer irfft, and rfft along one
    axis, stay on the fallback kernels, and get their axis moved to the end.
    """
    x, steps = node.all_input_nodes[0], _steps(node)
    if not (fx.tensors(x)[0].is_floating_point() or fx.tensors(x)[0].is_complex()):
        x = graph.cast(x, torch.float32)
    stays_on_its_kernel = len(steps) == 1 and steps[0].op is _RFFT
    if not stays_on_its_kernel and any(step.op in (_RFFT, _IRFFT) for step in steps):
        others = [step for step in steps if step.op not in (_RFFT, _IRFFT)]
        if not all(step.fits_a_matmul(x) for step in others):
            return None  # The kernel of a real transform takes all axes.
    for step in steps:
        x = _on_the_kernel(graph, x, step) if stays_on_its_kernel else transformed(graph, x, step)
    return None if x.target is node.target and x.args[0] is node.args[0] else x


def _steps(node: Node) -> list[AxisTransform]:
    x, counts, dims, norm = fx.arguments(node).values()
    if fx.op(node) in _ALONG_ONE_AXIS:
        return [AxisTransform(fx.op(node), counts, dims, norm)]
    rank = len(fx.shape(x))
    dims = list(dims or range(rank - len(counts or range(rank)), rank))
    counts = [None if count == -1 else count for count in counts or [-1] * len(dims)]
    last, other = _ALONG_SEVERAL[fx.op(node)]
    ops = [*[other] * (len(dims) - 1), last]
    steps = [AxisTransform(*each, norm) for each in zip(ops, counts, dims, strict=True)]
    return steps if last is _IRFFT else steps[::-1]


def transformed(graph: GraphEditor, x: Node, step: AxisTransform) -> Node:
    """Adds one transform, as a matmul if that is short enough."""
    if step.fits_a_matmul(x):
        return _as_matmul(graph, x, step)
    if step.op in (_RFFT, _IRFFT):
        return _on_the_kernel(graph, x, step)
    reason = f"the runtime has no complex FFT, and a matmul serves {_LONGEST_COMPLEX} points"
    raise Refusal(f"{reason} in complex64", Cause.COST)


def _on_the_kernel(graph: GraphEditor, x: Node, step: AxisTransform) -> Node:
    """The kernels work only along the last axis."""
    if step.dim % len(fx.shape(x)) == len(fx.shape(x)) - 1:
        return graph.call(step.op, x, step.count, -1, step.norm)
    turned = graph.call(aten.transpose.int, x, step.dim, -1)
    turned = graph.call(aten.clone.default, turned, memory_format=torch.contiguous_format)
    result = graph.call(step.op, turned, step.count, -1, step.norm)
    result = graph.call(aten.transpose.int, result, step.dim, -1)
    return graph.call(aten.clone.default, result, memory_format=torch.contiguous_format)


def _as_matmul(graph: GraphEditor, x: Node, step: AxisTransform) -> Node:
    call, units = graph.call, torch.eye(fx.shape(x)[step.dim], dtype=torch.float64)
    parts = [(x, units)]
    if fx.dtype(x) == torch.complex64:
        found = planes.of(graph, x, {})
        parts = [(found.real, units), (found.imaginary, units * 1j)]
    operands, matrices = [], []
    for part, basis in parts:  # The transform is linear in both parts.
        answers = step.op(basis, step.count, -1, step.norm).resolve_conj()
        # What the transform cuts off may hold inf, so it must not meet a weight of 0.
        if used := (answers.abs().amax(1) > 1e-12).nonzero().flatten().tolist():
            read = call(aten.slice.Tensor, part, step.dim, used[0], used[-1] + 1)
            operands.append(call(aten.transpose.int, read, step.dim, -1))
            matrices.append(answers[used[0] : used[-1] + 1])
    rows, matrix = call(aten.cat.default, operands, -1), torch.cat(matrices)

    def times(weights: Tensor) -> Node:
        constant = graph.once(
            (step.op, weights.shape, weights.numpy().tobytes()),
            lambda: graph.constant(weights.T.float()),
        )
        return call(aten.transpose.int, call(aten.linear.default, rows, constant), step.dim, -1)

    if not matrix.is_complex():
        return times(matrix)
    return call(aten.complex.default, times(matrix.real), times(matrix.imag))


# Cases.


@fourier_transforms.cases
def _fourier_transforms() -> Iterator[Case]:
    def short(size: Tensor, phase: Tensor) -> list[Tensor]:
        z = torch.polar(size.exp(), phase)
        reals = [torch.fft.irfft(z, dim=1), torch.fft.irfft(z, 11, 0, "ortho")]
        return [*reals, torch.fft.ifft(z, dim=1).imag, torch.fft.fft(size, 4, 1).real]

    def long(x: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(x, dim=0) * 2, dim=0)

    def planar(x: Tensor) -> list[Tensor]:
        z = torch.fft.rfft2(x, norm="ortho")
        cropped = torch.fft.fftn(x, (5, 4), (0, 2), "forward")
        return [torch.fft.irfft2(z * z, x.shape[1:]), cropped.imag]

    def cut(x: Tensor) -> list[Tensor]:
        """Neither reads the last column."""
        return [torch.fft.fft(x, 8).real, torch.fft.irfft(torch.complex(x.clamp(-9, 9), x))]

    yield Case(short, (randn(2, 9, 4), randn(2, 9, 4)), traps=False)
    yield values_only(long, randn(1024, 3))
    yield Case(planar, randn(3, 6, 7), traps=False)
    yield Case(cut, randn(3, 9).index_fill(1, torch.tensor(8), torch.inf), traps=False)
    yield values_only(lambda x: torch.fft.fft(x).real, torch.randint(9, (3, 8)))
