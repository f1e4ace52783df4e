"""GELU that a model spells out."""

import math
from collections.abc import Iterator

import sympy
import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite

aten = torch.ops.aten
_X, _GATE = sympy.symbols("x gate")
_MOST_STEPS = 14
_GATES = {aten.erf.default: "none", aten.tanh.default: "tanh"}
_ARITHMETIC = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.pow.Tensor_Scalar, aten.square.default, aten.neg.default),
)
_GATE_ARGUMENTS = {
    "none": _X / math.sqrt(2),
    "tanh": math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3),
}


@rewrite(aten.mul.Tensor, aten.div.Tensor)
def spelled_gelu(graph: GraphEditor, node: Node) -> Node | None:
    """GELU written out with tanh or erf, in any order of its terms, becomes one node.

    The terms are multiplied out, and each coefficient must be GELU's to 6 digits.
    """
    steps = _steps_behind(node)
    for gate in (step for step in steps if fx.op(step) in _GATES):
        for x in steps[1:]:
            if fx.dtype(x) != fx.dtype(node) or fx.shape(x) != fx.shape(node) or x is gate:
                continue
            outer = _polynomial(graph, node, {x: _X, gate: _GATE})
            inner = _polynomial(graph, gate.args[0], {x: _X})
            if outer is None or inner is None or not _equal(outer, _X * (1 + _GATE) / 2):
                continue
            form = _GATES[fx.op(gate)]
            if not _equal(inner, _GATE_ARGUMENTS[form]):
                raise Refusal(f"its gate takes {sympy.N(sympy.expand(inner), 6)}, unlike GELU's")
            return graph.call(aten.gelu.default, x, approximate=form)
    return None


def _steps_behind(node: Node) -> list[Node]:
    steps = [node]
    for step in steps:
        if fx.op(step) in (*_ARITHMETIC, *_GATES) and len(steps) < _MOST_STEPS:
            steps += [n for n in step.all_input_nodes if n not in steps]
    return steps


def _polynomial(
    graph: GraphEditor, node: object, known: dict[Node, sympy.Symbol], depth: int = 0
) -> sympy.Expr | None:
    """The node as a polynomial in the known nodes, or None if it is not one."""
    if not isinstance(node, Node):
        return _number(node)
    if node in known:
        return known[node]
    constant = graph.value(node)
    if constant is not None:
        return _number(constant.item()) if constant.numel() == 1 else None
    same_dtype = fx.dtype(node) == fx.dtype(next(iter(known)))
    if fx.op(node) not in _ARITHMETIC or not same_dtype or depth > _MOST_STEPS:
        return None
    operands = [_polynomial(graph, operand, known, depth + 1) for operand in node.args]
    if None in operands:
        return None
    return _combined(node, *operands)


def _combined(node: Node, first: sympy.Expr, second: sympy.Expr | None = None) -> sympy.Expr | None:
    op, alpha = fx.op(node), _number(node.kwargs.get("alpha", 1))
    if op is aten.neg.default:
        return -first
    if op is aten.mul.Tensor:
        return first * second
    if power := match.power(node):
        return first ** int(power.exponent) if power.exponent in (2, 3) else None
    if second is None or alpha is None:
        return None
    if op is aten.div.Tensor:
        return first / second if second.is_number and not second.is_zero else None
    return first + alpha * second if op is aten.add.Tensor else first - alpha * second


def _number(value: object) -> sympy.Expr | None:
    """A huge one could round the other terms away, which algebra does not see."""
    if isinstance(value, int | float) and abs(value) < 1e3:
        return sympy.Float(float(value))
    return None


def _equal(first: sympy.Expr, second: sympy.Expr) -> bool:
    ours, wanted = (sympy.Poly(p, _X, _GATE).as_dict() for p in (first, second))
    if ours.keys() != wanted.keys():
        return False
    return all(math.isclose(ours[term], wanted[term], rel_tol=3e-6) for term in wanted)


# Cases.


@spelled_gelu.cases
def _spelled_gelu() -> Iterator[Case]:
    def with_tanh(x: torch.Tensor, cubic: float = 0.044715) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))

    x = randn(2, 3, 4, 5)
    yield Case(with_tanh, x, nodes={"ApproxGelu": 1, "Tanh": 0})
    yield Case(lambda x: x * (torch.erf(x / math.sqrt(2)) + 1) / 2, x, nodes={"Gelu": 1})
    yield Case(lambda x: (with_tanh(x), with_tanh(x, 0.05)), x, nodes={"ApproxGelu": 1, "Tanh": 1})
