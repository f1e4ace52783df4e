"""Arithmetic by its meaning: a product of powers, or a polynomial."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch.fx import Node

from xnnconfigs import fx, match

aten = torch.ops.aten
ARITHMETIC = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Scalar, aten.mul.Tensor, aten.div.Tensor),
    *(aten.pow.Tensor_Scalar, aten.square.default, aten.neg.default),
)
_DEEPEST_PRODUCT, _DEEPEST_POLYNOMIAL = 4, 10
_LARGEST_NUMBER = 1e3  # A larger one could round other terms away, which algebra does not see.
Polynomial: TypeAlias = dict[tuple[int, int], float]
"""In two variables: the coefficient for each pair of exponents."""


@dataclass
class Factors:
    """`coefficient * prod(node ** exponent)`. A factor of 0, or one that cancels, gives NaN."""

    coefficient: float = 1.0
    powers: dict[Node, float] = field(default_factory=lambda: defaultdict(float))


def factors_of(node: Node, leaves: Collection[Node] = ()) -> Factors:
    """Takes products, quotients and powers apart, up to the `leaves`."""
    found = Factors()

    def take(operand: Node | float, exponent: float, depth: int) -> None:
        if not isinstance(operand, Node):
            found.coefficient *= operand**exponent if operand else math.nan
            return
        is_open = operand not in leaves and depth < _DEEPEST_PRODUCT and exponent in (1, -1)
        is_open = is_open and fx.dtype(operand) == fx.dtype(node)
        parts: list[tuple[Node | float, float]] = []
        if is_open and (power := match.power(operand)):
            parts = [(power.base, power.exponent)]
        elif is_open and fx.op(operand) in (aten.mul.Tensor, aten.div.Tensor):
            first, second = fx.arguments(operand).values()
            parts = [(first, 1), (second, 1 if fx.op(operand) is aten.mul.Tensor else -1)]
        if not parts:
            cancels = found.powers[operand] * exponent < 0  # 0 / 0 is not 1.
            found.powers[operand] += math.nan if cancels else exponent
        for part, own in parts:
            take(part, exponent * own, depth + 1)

    take(node, 1, 0)
    return found


def polynomial(
    node: object, variables: Mapping[Node, Polynomial], depth: int = 0
) -> Polynomial | None:
    """The node multiplied out, or None if it is no polynomial of the variables in their dtype."""
    if not isinstance(node, Node):
        is_small = isinstance(node, int | float) and abs(node) < _LARGEST_NUMBER
        return {(0, 0): float(node)} if is_small else None  # type: ignore[arg-type]
    if node in variables:
        return variables[node]
    op, same_dtype = fx.op(node), fx.dtype(node) == fx.dtype(next(iter(variables)))
    if op not in ARITHMETIC or not same_dtype or depth > _DEEPEST_POLYNOMIAL:
        return None
    operands = []
    for operand in fx.arguments(node).values():
        operands.append(polynomial(operand, variables, depth + 1))
        if operands[-1] is None:
            return None
    return _combined(node, *operands)  # type: ignore[arg-type]


def _combined(node: Node, first: Polynomial, *rest: Polynomial) -> Polynomial | None:
    op, minus = fx.op(node), {(0, 0): -1.0}
    if op is aten.neg.default:
        return _product(first, minus)
    if op is aten.mul.Tensor:
        return _product(first, rest[0])
    if power := match.power(node):
        square = _product(first, first)
        return {2.0: square, 3.0: _product(square, first)}.get(power.exponent)
    if op is aten.pow.Tensor_Scalar:
        return None
    if op is aten.div.Tensor:
        divisor = rest[0].get((0, 0)) if len(rest[0]) == 1 else None
        return _product(first, {(0, 0): 1 / divisor}) if divisor else None
    second, alpha = rest
    if op is aten.rsub.Scalar:
        first, second = second, first
    second = _product(second, alpha if op is aten.add.Tensor else _product(alpha, minus))
    return {term: first.get(term, 0) + second.get(term, 0) for term in first | second}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (a, b), left in first.items():
        for (c, d), right in second.items():
            result[a + c, b + d] += left * right
    return result
