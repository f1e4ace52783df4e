"""Sizes as plain ints or sympy expressions. Unlike a SymInt, these never record a guard."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy
import torch

from xnnconfigs.compat.names import ValueRanges, bound_sympy

Size: TypeAlias = Any  # int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
SizeBounds: TypeAlias = int | Mapping[str, int] | None
LARGEST = 2**31 - 1  # The runtime keeps sizes in 32 bits.
LEAST_BOUND = 3  # Memory planning takes a size with a lower upper bound as fixed.


def size_of(number: object) -> Size:
    """A SymInt as an int or an expression."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    return int(number) if isinstance(number, sympy.Integer) else number


def is_dynamic(size: Size) -> bool:
    """Whether a size is known only at run time."""
    return isinstance(size, sympy.Basic) and not size.is_Number


def dynamic_count(shape: Iterable[Size]) -> int:
    return sum(map(is_dynamic, shape))


def product(shape: Iterable[Size]) -> Size:
    return size_of(math.prod(shape))


def same(a: Size, b: Size) -> bool:
    return a == b or (is_dynamic(a) and is_dynamic(b) and sympy.expand(a - b) == 0)


def data_symbols(shape: Iterable[Size]) -> list[sympy.Symbol]:
    """The symbols whose value depends on tensor contents. torch names them u0, u1, ..."""
    symbols = {s for size in shape if is_dynamic(size) for s in size.free_symbols}
    return sorted((s for s in symbols if s.name.startswith("u")), key=str)


def shrinks_with(size: Size, symbol: sympy.Symbol) -> bool:
    """Whether it is like `64 - n`."""
    return bool(sympy.expand(size).coeff(symbol).is_negative)


class Ranges:
    """What is proven about each symbol."""

    def __init__(
        self, known: Mapping[sympy.Symbol, ValueRanges], from_zero: Iterable[sympy.Symbol] = ()
    ) -> None:
        self._known = known
        self.from_zero = set(from_zero)  # Tracing takes the sizes of inputs to be at least 2.

    def _bounds(self, size: Size) -> ValueRanges:
        anything = ValueRanges.unknown_int()
        return bound_sympy(size, {s: self._known.get(s, anything) for s in size.free_symbols})

    def lower(self, size: Size) -> int:
        return int(max(self._bounds(size).lower, -LARGEST)) if is_dynamic(size) else int(size)

    def upper(self, size: Size) -> int:
        """LARGEST stands for no bound."""
        return int(min(self._bounds(size).upper, LARGEST)) if is_dynamic(size) else int(size)

    def data_may_empty(self, size: Size) -> bool:
        """Whether the contents of a tensor can make it 0."""
        return bool(data_symbols([size])) and self.lower(size) < 1

    def may_be_empty(self, size: Size) -> bool:
        """Whether data can make it 0, or an input whose dynamic axis starts at 0."""
        if not is_dynamic(size):
            return False
        symbols = size.free_symbols & self.from_zero
        return self.data_may_empty(size) or any(size.subs(symbol, 0) == 0 for symbol in symbols)

    def could_equal(self, a: Size, b: Size) -> bool:
        """Compares at one large point, which tells a wrong formula from another form."""
        if same(a, b):
            return True
        symbols = sympy.sympify(a).free_symbols | sympy.sympify(b).free_symbols
        if any(s not in self._known for s in symbols):
            return True
        point = {s: min(self.upper(s), 2**20) for s in symbols}
        return bool(sympy.sympify(a).subs(point) == sympy.sympify(b).subs(point))
