"""Elementwise arithmetic and casts."""

from collections.abc import Iterator

import torch
from torch import randn

from xnnconfigs import Builder, Case, Cause, Value, lowering

aten = torch.ops.aten


@lowering(
    *(o for p in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div) for o in (p.Tensor, p.Scalar)),
    keeps_half=True,
)
def arithmetic(b: Builder, x: Value | float, y: Value | float, alpha: float = 1) -> Value:
    """Lowers add, sub, rsub, mul and div, with tensors or numbers, and with alpha."""
    name = b.op.overloadpacket.__name__
    if name == "rsub":
        name, x, y = "sub", y, x
    if b.fixed(alpha, "alpha") != 1:  # Eager rounds to float16 once, at the end.
        x, y = (b.cast(v, torch.float32) if isinstance(v, Value) else v for v in (x, y))
        y = y * alpha
    return getattr(b, name)(x, y)


@lowering(aten.pow.Tensor_Scalar, aten.reciprocal.default, aten.sqrt.default, aten.rsqrt.default)
def power(b: Builder, x: Value, exponent: float = 0) -> Value:
    """Lowers pow, reciprocal, sqrt and rsqrt.

    The exponent is a multiple of 0.5 between -8 and 8. Under a half exponent, values below 2e-37
    count as 0, and -inf gives NaN.
    """
    named = {aten.reciprocal.default: -1, aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5}
    return x ** named.get(b.op, exponent)


@lowering(aten.maximum.default, aten.minimum.default)
def extremum(b: Builder, x: Value, y: Value) -> Value:
    """Lowers maximum and minimum of two tensors. A NaN on either side reaches the result."""
    return b.maximum(x, y) if b.op is aten.maximum.default else b.minimum(x, y)


@lowering(aten._to_copy.default, "dim_order_ops._to_dim_order_copy.default", keeps_half=True)
def cast(b: Builder, x: Value, dtype: torch.dtype | None = None, **layout: object) -> Value:
    """Lowers casts between float32, float16 and bfloat16, from bool or uint8, and of layouts."""
    if x.dtype == torch.uint8 and not x.is_constant:
        x = b.from_bytes(x)
    return b.cast(x, dtype or x.dtype)


# Cases.


@arithmetic.cases
def _arithmetic() -> Iterator[Case]:
    yield Case(lambda x: (1 - x) * 3 / 7 + x * x, randn(2, 3, 4, 5), extreme=True)
    yield Case(lambda x, y: x.add(y, alpha=3).sub(y, alpha=0.5), (randn(3, 4), randn(4)))
    yield Case(lambda x: x * 1e5 * 1e-5, randn(3, 4) / 100)
    yield Case(lambda x: x + 1, torch.arange(4), refused=Cause.DTYPE)


@power.cases
def _power() -> Iterator[Case]:
    for exponent in (3, -2, 0, 0.5, -0.5):
        yield Case(lambda x, e=exponent: x**e, randn(2, 3, 4, 5).abs() + 0.5, extreme=True)
    yield Case(lambda x: x**2.5 + x.reciprocal() + x.sqrt() + x.rsqrt(), randn(3, 4).abs() + 0.5)
    yield Case(lambda x: x**0.3, randn(3, 4).abs(), refused="exponent 0.3")


@extremum.cases
def _extremum() -> Iterator[Case]:
    pair = randn(8, 4), randn(8, 4)
    yield Case(lambda x, y: (x.maximum(y), y.maximum(x), x.minimum(y)), pair, extreme=True)
    yield Case(lambda x, y: torch.maximum(x, y * 0), (randn(2, 1), randn(2, 3)))


@cast.cases
def _cast() -> Iterator[Case]:
    yield Case(lambda x, keep: x * keep.float(), (randn(3, 4), randn(3, 4) > 0))
    yield Case(lambda x: (x + 1).half().float().relu(), randn(3, 4).half().float(), traps=False)
    yield Case(lambda x: x.float(), torch.arange(4), refused=Cause.DTYPE)
