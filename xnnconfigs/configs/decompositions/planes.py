"""Complex arithmetic on real and imaginary planes. The runtime has few complex kernels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis import masks
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES
from xnnconfigs.analysis.graph import behind, is_result
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten
_PARTS = (aten.real.default, aten.imag.default)
ENDINGS = (*_PARTS, aten.abs.default, aten.angle.default, aten.view_as_real.default)
_PICKS = (aten.slice.Tensor, aten.select.int)
_JOINS = (aten.cat.default, aten.stack.default)
_MOVES = (*RESHAPES, *PERMUTES, *_PICKS, aten.clone.default, aten.neg.default, *_JOINS)
_CONJUGATES = (aten._conj.default, aten.conj_physical.default, aten._conj_physical.default)  # noqa: SLF001
_BINARY = (aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor)
_MAKERS = (aten.polar.default, aten.complex.default, aten.view_as_complex.default)
# These apply to each plane by itself.
_LINEAR = (
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
    *(aten.cumsum.default, aten.flip.default, aten.roll.default, aten.pad.default),
    *(aten.constant_pad_nd.default, aten.zeros_like.default),
)
_MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_FUNCTIONS = (aten.exp.default, aten.log.default)
_STEPS = (
    *_MOVES,
    *_CONJUGATES,
    *_BINARY,
    *_MAKERS,
    *_LINEAR,
    *_MATMULS,
    *_FUNCTIONS,
    *masks.CHOICES,
)
Operand = Node | float


@dataclass(frozen=True)
class Planes:
    """A complex tensor as two real ones."""

    real: Node
    imaginary: Node


def _is_complex(node: Node) -> bool:
    return fx.dtype(node) == torch.complex64


def _is_step(node: Node) -> bool:
    if not _is_complex(node):
        return False
    if power := match.power(node):
        return fx.op(node) in _STEPS or (_is_complex(power.base) and power.exponent != 0)
    if fx.op(node) in _BINARY:
        return len(node.args) == 2 and not node.kwargs
    if fx.op(node) in _LINEAR:
        named = fx.arguments(node)
        return _is_complex(named["self"]) and not named.get("value") and not named.get("dtype")
    return fx.op(node) in _STEPS


def sources(x: Node) -> list[Node]:
    """The complex tensors behind x, up to those whose op has no form on planes."""

    def operands(node: Node) -> list[Node]:
        return list(filter(_is_complex, node.all_input_nodes)) if _is_step(node) else []

    return behind(x, operands) if _is_complex(x) else []


def ends_in_reals(x: Node) -> bool:
    """Whether nothing needs it, or what is computed from it, as a complex tensor."""
    readers = behind(x, lambda node: node.users if node is x or _is_step(node) else ())
    return all(_is_step(node) or fx.op(node) in ENDINGS for node in readers[1:])


def of(graph: GraphEditor, x: Node, given: Mapping[Node, Planes | None]) -> Planes:
    known: dict[Node, Planes] = {}
    for node in sources(x):
        make = partial(_computed, graph, node, known)
        known[node] = given.get(node) or graph.once(("planes", node), make)
    return known[x]


def _unstacked(graph: GraphEditor, pairs: Node) -> Planes:
    return Planes(*(graph.call(aten.select.int, pairs, -1, part) for part in (0, 1)))


def _stored(graph: GraphEditor, data: torch.Tensor) -> Planes:
    parts = data.real, data.resolve_conj().imag
    return Planes(*(graph.constant(part.float()) for part in parts))


def _size_of(graph: GraphEditor, real: Node, imaginary: Node) -> Node:
    """About the magnitude. The parts are divided by it, since their squares may leave float32."""
    sizes = (graph.call(aten.abs.default, part) for part in (real, imaginary))
    return graph.call(aten.clamp.default, graph.call(aten.add.Tensor, *sizes), 2e-38, 1e38)


def _computed(graph: GraphEditor, node: Node, known: Mapping[Node, Planes]) -> Planes:
    if (data := graph.value(node)) is not None:
        return _stored(graph, data)
    if not _is_step(node):
        return _unstacked(graph, graph.call(aten.view_as_real.default, node))
    call, op, first = graph.call, fx.op(node), node.all_input_nodes[0]
    if op is aten.view_as_complex.default:
        return _unstacked(graph, first)
    if op is aten.complex.default:
        return _broadcast(graph, node, *fx.arguments(node).values())
    if op is aten.polar.default:
        return _polar(graph, *fx.arguments(node).values())
    if op in _BINARY:
        left, right = (_parts(graph, side, known) for side in node.args)
        return _broadcast(graph, node, *_combined(graph, op, left, right))
    if op in _JOINS:
        parts = zip(
            *(_whole_parts(graph, x, known) for x in fx.arguments(node)["tensors"]), strict=True
        )
        return Planes(*(call(op, list(each), *node.args[1:], **node.kwargs) for each in parts))
    if where := masks.where_of(node):
        branches = (_parts(graph, x, known) for x in (where.if_true, where.if_false))
        choices = (_chosen(graph, where.condition, *pair) for pair in zip(*branches, strict=True))
        return _broadcast(graph, node, *choices)
    if op in _MATMULS:
        (a, b), (c, d) = (_whole_parts(graph, side, known) for side in node.args)
        real = call(aten.sub.Tensor, call(op, a, c), call(op, b, d))
        return Planes(real, call(aten.add.Tensor, call(op, a, d), call(op, b, c)))
    real, imaginary = known[first].real, known[first].imaginary
    if power := match.power(node):
        return _raised(graph, known[first], power.exponent)
    if op is aten.log.default:
        logarithm = call(aten.log.default, _magnitude(graph, known[first]))
        return Planes(logarithm, call(aten.atan2.default, imaginary, real))
    if op is aten.exp.default:
        return _polar(graph, call(aten.exp.default, real), imaginary)
    if op in _CONJUGATES:
        return Planes(real, call(aten.neg.default, imaginary))
    return Planes(*(call(op, part, *node.args[1:], **node.kwargs) for part in (real, imaginary)))


def _whole_parts(graph: GraphEditor, operand: object, known: Mapping[Node, Planes]) -> list[Node]:
    """Returns both planes of a tensor, which may be real."""
    assert isinstance(operand, Node)
    planes = _broadcast(graph, operand, *_parts(graph, operand, known))
    return [planes.real, planes.imaginary]


def _chosen(graph: GraphEditor, condition: Node, *branches: Operand) -> Node:
    tensors = (
        x if isinstance(x, Node) else graph.constant(torch.tensor(float(x))) for x in branches
    )
    return graph.call(aten.where.self, condition, *tensors)


def _raised(graph: GraphEditor, base: Planes, exponent: float) -> Planes:
    parts: list[Operand] = [base.real, base.imaginary]
    if exponent not in (-2, -1, 1, 2, 3):
        radius = graph.call(aten.pow.Tensor_Scalar, _magnitude(graph, base), exponent)
        angle = graph.call(aten.atan2.default, base.imaginary, base.real)
        return _polar(graph, radius, graph.call(aten.mul.Tensor, angle, exponent))
    result = parts
    for _ in range(int(abs(exponent)) - 1):
        result = _combined(graph, aten.mul.Tensor, result, parts)
    real, imaginary = _combined(graph, aten.div.Tensor, [1, 0], result) if exponent < 0 else result
    assert isinstance(real, Node) and isinstance(imaginary, Node)
    return Planes(real, imaginary)


def _polar(graph: GraphEditor, radius: Node, angle: Node) -> Planes:
    turns = (graph.call(op, angle) for op in (aten.cos.default, aten.sin.default))
    return Planes(*(graph.call(aten.mul.Tensor, radius, turn) for turn in turns))


def _parts(graph: GraphEditor, operand: object, known: Mapping[Node, Planes]) -> list[Operand]:
    if not isinstance(operand, Node):
        assert isinstance(operand, int | float | complex)
        return [operand.real, operand.imag]
    if operand in known:
        return [known[operand].real, known[operand].imaginary]
    if fx.dtype(operand) and fx.tensors(operand)[0].is_complex():  # A scalar of another precision.
        data = graph.value(operand)
        wide = (
            _unstacked(graph, graph.call(aten.view_as_real.default, operand))
            if data is None
            else _stored(graph, data)
        )
        return [graph.cast(part, torch.float32) for part in (wide.real, wide.imaginary)]
    return [graph.cast(operand, torch.float32) if fx.dtype(operand) else operand, 0]


def _combined(
    graph: GraphEditor, op: object, left: list[Operand], right: list[Operand]
) -> list[Operand]:
    def times(a: Operand, b: Operand) -> Operand:
        if not isinstance(a, Node):
            return times(b, a) if isinstance(b, Node) else a * b
        return 0 if b == 0 else graph.call(aten.mul.Tensor, a, b)

    def plus(a: Operand, b: Operand, sign: int = 1) -> Operand:
        if not isinstance(a, Node):
            return plus(times(b, sign), a) if isinstance(b, Node) else a + sign * b
        return a if b == 0 else graph.call(aten.add.Tensor if sign > 0 else aten.sub.Tensor, a, b)

    if op is aten.rsub.Scalar:
        op, left, right = aten.sub.Tensor, right, left
    (a, b), (c, d) = left, right
    if op in (aten.add.Tensor, aten.sub.Tensor):
        sign = 1 if op is aten.add.Tensor else -1
        return [plus(a, c, sign), plus(b, d, sign)]
    if op is aten.mul.Tensor:
        return [plus(times(a, c), times(b, d), -1), plus(times(a, d), times(b, c))]
    divisor = c
    if d != 0:
        near_c, near_d = c, d
        if isinstance(c, Node) and isinstance(d, Node):
            size = _size_of(graph, c, d)
            near_c, near_d = (graph.call(aten.div.Tensor, part, size) for part in (c, d))
        elif not isinstance(c, Node) and not isinstance(d, Node):
            near_c, near_d = c / math.hypot(c, d), d / math.hypot(c, d)
        divisor = plus(times(c, near_c), times(d, near_d))
        a, b = _combined(graph, aten.mul.Tensor, left, [near_c, times(near_d, -1)])
    return [0 if part == 0 else graph.call(aten.div.Tensor, part, divisor) for part in (a, b)]


def _broadcast(graph: GraphEditor, node: Node, *parts: Operand) -> Planes:
    """Both planes in the node's shape."""
    sizes = graph.sizes(node)

    def whole(part: Operand) -> Node:
        if not isinstance(part, Node):
            return graph.call(aten.full.default, sizes, part, dtype=torch.float32)
        is_whole = fx.shape(part) == fx.shape(node)
        return part if is_whole else graph.call(aten.expand.default, part, sizes)

    return Planes(*map(whole, parts))


def energies(graph: GraphEditor) -> dict[Node, Node]:
    """The square of each magnitude that this rewrite has made."""
    return graph.once("energies", dict)


def ending(graph: GraphEditor, node: Node, planes: Planes) -> Node:
    """The real result that the node takes from a complex tensor."""
    call, op = graph.call, fx.op(node)
    if op in _PARTS:
        return planes.real if op is aten.real.default else planes.imaginary
    if op is aten.angle.default:
        return call(aten.atan2.default, planes.imaginary, planes.real)
    if op is not aten.abs.default:
        return call(aten.stack.default, [planes.real, planes.imaginary], -1)
    return _magnitude(graph, planes)


def _magnitude(graph: GraphEditor, planes: Planes) -> Node:
    call = graph.call
    parts, size = (planes.real, planes.imaginary), _size_of(graph, planes.real, planes.imaginary)
    near_one = _energy(graph, *(call(aten.div.Tensor, part, size) for part in parts))
    magnitude = call(aten.mul.Tensor, call(aten.sqrt.default, near_one), size)
    energies(graph)[magnitude] = _energy(graph, *parts)
    return magnitude


def _energy(graph: GraphEditor, *parts: Node) -> Node:
    return graph.call(aten.add.Tensor, *(graph.call(aten.mul.Tensor, x, x) for x in parts))


@rewrite(phase="decompose")
def complex_arithmetic(graph: GraphEditor, node: Node) -> Node | None:
    """Runs complex64 arithmetic on real planes: also powers, exp, log, matmuls, sums and where.

        complex(a, b) * complex(c, d)  ->  a * c - b * d, a * d + b * c

    They are packed again for an op that needs complex numbers, such as a long irfft.
    """
    is_ending = fx.op(node) in ENDINGS and fx.dtype(node) == torch.float32
    x = node.all_input_nodes[0] if is_ending else node
    if not _is_step(x) or all(fx.op(step) in _MOVES for step in filter(_is_step, sources(x))):
        return None
    if is_ending:
        return ending(graph, node, of(graph, x, {}))
    needy = [user for user in node.users if not _is_step(user) and fx.op(user) not in ENDINGS]
    if not needy and not is_result(node):
        return None
    found, call = of(graph, x, {}), graph.call
    # No kernel builds a complex number, but the first bin of rfft([a, -b, 0, 0]) is a + bi.
    pairs = call(aten.stack.default, [found.real, call(aten.neg.default, found.imaginary)], -1)
    padded = call(aten.constant_pad_nd.default, pairs, [0, 2])
    first = call(aten.slice.Tensor, call(aten.fft_rfft.default, padded), -1, 1, 2)
    packed = call(aten.squeeze.dim, first, -1)
    graph.once(("planes", packed), lambda: found)
    return packed


# Cases.


@complex_arithmetic.cases
def _complex_arithmetic() -> Iterator[Case]:
    turns = torch.polar(torch.ones(9, 5), randn(9, 5))

    def rotated(x: torch.Tensor) -> list[torch.Tensor]:
        z = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns
        w = (2j - z.conj()) / (z + 3)
        return [torch.view_as_real(z), w.abs(), (torch.complex(x, x.cos()) / 2).imag]

    def vocoder(size: torch.Tensor, phase: torch.Tensor) -> torch.Tensor:
        return torch.fft.irfft(size.exp() * torch.exp(1j * phase))

    def several(x: torch.Tensor) -> torch.Tensor:
        z = torch.complex(x, x.flip(0) + 0.5)
        powers = [1 / z, z**2, z**-2, z.sqrt(), z.log(), z @ z.mT, z.where(x > 0, 1j), x, z.flip(0)]
        return torch.view_as_real(torch.stack(powers) + z.mean(0) + z.cumsum(1))

    yield values_only(several, randn(4, 4))
    yield Case(rotated, randn(9, 10), traps=False)
    yield values_only(vocoder, (randn(2, 513), randn(2, 513)))
