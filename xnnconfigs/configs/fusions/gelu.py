"""GELU that a model decomposes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.algebra import ARITHMETIC, Polynomial, polynomial
from xnnconfigs.analysis.graph import nearby

aten = torch.ops.aten
_MOST_STEPS = 14
_X, _GATE, _X_TIMES_GATE, _X_CUBED = (1, 0), (0, 1), (1, 1), (3, 0)
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class _Form:
    """GELU as a polynomial of x and one gate, whose argument is a polynomial of x."""

    approximate: str
    outer: Polynomial
    argument: Polynomial


_MEAN = {_X: 0.5, _X_TIMES_GATE: 0.5}
_FORMS = {
    aten.erf.default: _Form("none", _MEAN, {_X: 0.5**0.5}),
    aten.erfc.default: _Form("none", {_X_TIMES_GATE: 0.5}, {_X: -(0.5**0.5)}),
    aten.special_ndtr.default: _Form("none", {_X_TIMES_GATE: 1}, {_X: 1}),
    aten.tanh.default: _Form("tanh", _MEAN, {_X: _SLOPE, _X_CUBED: _SLOPE * _CUBIC}),
    aten.sigmoid.default: _Form(
        "tanh", {_X_TIMES_GATE: 1}, {_X: 2 * _SLOPE, _X_CUBED: 2 * _SLOPE * _CUBIC}
    ),
}


@rewrite(aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, phase="fuse")
def spelled_gelu(graph: GraphEditor, node: Node) -> Node | None:
    """A decomposed GELU becomes one op, whatever the order of its terms.

        0.5 * x * (1 + erf(x / sqrt(2)))  ->  gelu(x)

    The terms are multiplied out, and each coefficient must be GELU's to 6 digits.
    """
    steps = nearby(node, (*ARITHMETIC, *_FORMS), _MOST_STEPS)
    alike = [n for n in steps[1:] if fx.dtype(n) == fx.dtype(node) and fx.dtype(n)]
    for gate in (step for step in alike if fx.op(step) in _FORMS):
        form = _FORMS[fx.op(gate)]
        for x in (step for step in alike if step < gate and fx.shape(step) == fx.shape(node)):
            if not _equal(polynomial(node, {x: {_X: 1}, gate: {_GATE: 1}}), form.outer):
                continue
            argument = polynomial(gate.args[0], {x: {_X: 1}})
            if _equal(argument, form.argument):
                return graph.call(aten.gelu.default, x, approximate=form.approximate)
            if argument and fx.op(gate) is not aten.sigmoid.default:  # That may well be SiLU.
                terms = " + ".join(f"{c:.6g} * x**{n}" for (n, _), c in sorted(argument.items()))
                raise Refusal(f"not fused as GELU: its gate takes {terms}, unlike GELU's")
    return None


def _equal(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or {term for term in found if found[term]} != wanted.keys():
        return False
    return all(math.isclose(found[term], wanted[term], rel_tol=3e-6) for term in wanted)


# Cases.


@spelled_gelu.cases
def _spelled_gelu() -> Iterator[Case]:
    def with_tanh(x: torch.Tensor, cubic: float = 0.044715) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))

    x = randn(2, 3, 4, 5)
    yield Case(with_tanh, x, nodes={"ApproxGelu": 1, "Tanh": 0})
    yield Case(lambda x: x * (torch.erf(x / math.sqrt(2)) + 1) / 2, x, nodes={"Gelu": 1})
    yield Case(lambda x: (with_tanh(x), with_tanh(x, 0.05)), x, nodes={"ApproxGelu": 1, "Tanh": 1})
