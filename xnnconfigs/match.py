"""Small steps that find a pattern, for rewrites.

Each takes a node or a number, and looks at the overload and at every argument: an `add` with an
alpha is no sum, and a `div` that rounds is no quotient.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from xnnconfigs import fx

__all__ = ["Power", "call", "either_way", "power", "product", "quotient", "sum"]

aten = torch.ops.aten
Operand: TypeAlias = Node | float
_ROOTS = {
    aten.square.default: 2.0,
    aten.sqrt.default: 0.5,
    aten.rsqrt.default: -0.5,
    aten.reciprocal.default: -1.0,
}


@dataclass(frozen=True)
class Power:
    """`base ** exponent`."""

    base: Node
    exponent: float


def call(node: object, *ops: object) -> dict[str, Any] | None:
    """Returns the arguments by name, if the node calls one of these overloads."""
    return fx.arguments(node) if isinstance(node, Node) and fx.op(node) in ops else None


def either_way(first: Operand, second: Operand) -> Iterator[tuple[Any, Any]]:
    """Yields two operands in both orders."""
    yield first, second
    yield second, first


def sum(node: object) -> Iterator[tuple[Any, Any]]:
    """Yields the terms of `a + b` in both orders, or nothing if the node is no such sum."""
    named = call(node, aten.add.Tensor, aten.add.Scalar)
    if named and named["alpha"] == 1:
        yield from either_way(named["self"], named["other"])


def product(node: object) -> Iterator[tuple[Any, Any]]:
    """Yields the factors of `a * b` in both orders, or nothing if the node is no product."""
    if named := call(node, aten.mul.Tensor, aten.mul.Scalar):
        yield from either_way(named["self"], named["other"])


def quotient(node: object) -> Iterator[tuple[Any, Any]]:
    """Yields the dividend and divisor of `a / b` or of `a * b ** -1`, or else nothing."""
    if named := call(node, aten.div.Tensor, aten.div.Scalar):
        yield named["self"], named["other"]
    for dividend, factor in product(node):
        inverse = power(factor)
        if inverse and inverse.exponent == -1:
            yield dividend, inverse.base


def power(node: object) -> Power | None:
    """Matches a fixed power: pow, square, sqrt, rsqrt, reciprocal, `x * x` or `1 / x`."""
    if named := call(node, aten.pow.Tensor_Scalar):
        fixed = isinstance(named["exponent"], int | float)
        return Power(named["self"], named["exponent"]) if fixed else None
    if named := call(node, *_ROOTS):
        return Power(named["self"], _ROOTS[fx.op(node)])
    for first, second in product(node):
        if first is second:
            return Power(first, 2)
        if type(second) in (int, float) and second == 1:  # `1 / x` is traced so.
            return power(first)
    return None
