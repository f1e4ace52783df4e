"""Elementwise ops, with PyTorch's answers at 0, inf and NaN where XNNPACK's kernels differ."""

import math
import operator
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F

from xnnconfigs.builder import half
from xnnconfigs.builder.core import check
from xnnconfigs.builder.graph import Tensor, declared
from xnnconfigs.builder.layout import Compute
from xnnconfigs.builder.shapes import Shapes
from xnnconfigs.builder.value import Operand, Value
from xnnconfigs.core.dtypes import FLOATS, dtype_refusal
from xnnconfigs.core.qparams import QParams
from xnnconfigs.core.sizes import Shape, is_dynamic

_MAX = torch.finfo(torch.float32).max
_LARGEST_EXPONENT = 8
_MOST_STEPS = 12
_LINEAR = (
    *("FullyConnected", "Add", "Subtract", "Multiply", "Convert"),
    *("StaticReshape", "StaticTranspose", "StaticSlice"),
)


def broadcast(first: Shape, second: Shape) -> Shape:
    sizes = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        fits = a == b or 1 in (a, b) or is_dynamic(a) or is_dynamic(b)
        check(fits, f"{list(first)} and {list(second)} do not broadcast")
        takes_b = a == 1 or (is_dynamic(a) and b != 1)
        sizes.append(b if takes_b else a)
    return tuple(reversed(sizes))


def _is_activation(tensor: Tensor | None) -> bool:
    """Whether a convolution or a norm made it, with only weights, scales and offsets since."""
    for _ in range(_MOST_STEPS):
        if not tensor or tensor.normalized or not tensor.producer:
            break
        maker = tensor.producer
        if maker.kind in ("Conv2d", "DepthwiseConv2d"):
            return True
        computed = [operand for operand in maker.inputs if operand and not operand.is_constant]
        tensor = computed[0] if len(computed) == 1 and maker.kind in _LINEAR else None
    return bool(tensor and tensor.normalized)


def _is_half(kind: str, operand: Operand) -> bool:
    if isinstance(operand, Value):
        return operand.dtype == torch.float16
    return isinstance(operand, int | float) and half.fits_half(kind, operand)


class Elementwise(Shapes):
    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Casts a float, a bool or any constant to float32, float16 or bfloat16."""
        if dtype not in FLOATS:
            raise dtype_refusal(dtype)
        if x.dtype == dtype:
            return x
        source, shape = x.tensor, x.tensor.shape
        if x.dtype not in (*FLOATS, torch.bool) and not x.is_constant:
            raise dtype_refusal(x.dtype)
        if x.is_constant and x.dtype != torch.bool:
            # A wider copy is narrowed again when it is stored.
            result = self._layout.derived(lambda data: data.to(dtype), [source], shape, dtype)
        else:
            folded = self._layout.folded(lambda data: data.to(dtype), [source], shape, dtype)
            result = folded or self._layout.node("Convert", [source], shape, dtype)
        return self._value(result, x.order)

    def from_bytes(self, x: Value) -> Value:
        """Returns an int8 or uint8 input of the delegate as float32."""
        is_plain = x.dtype in (torch.int8, torch.uint8) and not x.tensor.declaration
        check(is_plain, "it takes bytes that are no quantized activation")
        if x.is_constant:
            return self.cast(x, torch.float32)
        return self._value(
            self._layout.node("Convert", [x.tensor], x.tensor.shape, torch.float32), x.order
        )

    def fake_quantize(self, x: Value, scale: float, zero_point: int) -> Value:
        """Rounds float32 to the numbers that an int8 with this scale and zero point stands for.

        The ops between two of these run in 8 bits, wherever XNNPACK has such kernels.
        """
        self._floats(x)
        grid, source = QParams(scale, zero_point), self.cast(x, torch.float32).tensor
        result = self._layout.folded(grid.rounded, [source], source.shape)
        if not result:
            rounded = Tensor(source.shape, torch.int8, declaration=declared(grid))
            rounded = self._layout.graph.add("Convert", [source], rounded)
            result = self._layout.node("Convert", [rounded], source.shape, torch.float32)
        return self._value(result, x.order)

    def add(self, a: Operand, b: Operand) -> Value:
        """Returns a + b. It broadcasts, as all binary ops do."""
        return self._binary("Add", operator.add, a, b, neutral=0)

    def sub(self, a: Operand, b: Operand) -> Value:
        """Returns a - b."""
        return self._binary("Subtract", operator.sub, a, b, neutral=0)

    def mul(self, a: Operand, b: Operand) -> Value:
        """Returns a * b."""
        if a is b and isinstance(a, Value):
            return self.square(a)
        return self._binary("Multiply", operator.mul, a, b, neutral=1)

    def div(self, a: Operand, b: Operand) -> Value:
        """Returns a / b."""
        return self._binary("Div", operator.truediv, a, b, neutral=1)

    def pow(self, x: Value, exponent: float) -> Value:
        """Returns x ** exponent, for a multiple of 0.5 between -8 and 8."""
        self.require(
            abs(self.fixed(exponent, "exponent")) <= _LARGEST_EXPONENT and exponent % 0.5 == 0,
            f"its exponent {exponent} is not a multiple of 0.5 between -8 and 8",
        )
        if exponent == 0:
            return self.full_like(x, 1.0)
        if exponent == -0.5:
            return self.rsqrt(x)
        factors = [self.sqrt(x)] if exponent % 1 else []
        for bit in reversed(f"{int(abs(exponent)):b}"):
            if bit == "1":
                factors.append(x)
            x = self.square(x)
        result = reduce(operator.mul, factors)
        return result if exponent > 0 else 1 / result

    def maximum(self, a: Value, b: Value, ordinary: bool = False) -> Value:
        """As torch.maximum. With `ordinary`, which saves four nodes, x86 gives b for NaN in a."""
        result = self._binary("Maximum", torch.maximum, a, b)
        return result if ordinary else self._keeping_nan(result, a, b)

    def minimum(self, a: Value, b: Value, ordinary: bool = False) -> Value:
        """As torch.minimum. With `ordinary`, which saves four nodes, x86 gives b for NaN in a."""
        result = self._binary("Minimum", torch.minimum, a, b)
        return result if ordinary else self._keeping_nan(result, a, b)

    def clamp(self, x: Value, min: float | None = None, max: float | None = None) -> Value:
        """As torch.clamp with numbers."""
        low = -math.inf if min is None else float(self.fixed(min, "lower limit"))
        high = math.inf if max is None else float(self.fixed(max, "upper limit"))
        self.require(not math.isnan(low) and not math.isnan(high), "a limit is NaN")
        limits = torch.tensor([low, high], dtype=torch.float64).clamp(max=high)
        low, high = limits.float().tolist()
        return self._unary("Clamp", lambda data: data.clamp(low, high), x, clamp=(low, high))

    def neg(self, x: Value) -> Value:
        """Returns -x."""
        return self._unary("Negate", torch.neg, x, exact=True)

    def abs(self, x: Value) -> Value:
        """Returns |x|."""
        return self._unary("Abs", torch.abs, x, exact=True)

    def square(self, x: Value) -> Value:
        """Returns x * x."""
        return self._unary("Square", torch.square, x, exact=True)

    def floor(self, x: Value) -> Value:
        """Rounds down."""
        return self._unary("Floor", torch.floor, x)

    def ceil(self, x: Value) -> Value:
        """Rounds up."""
        return self._unary("Ceiling", torch.ceil, x)

    def sqrt(self, x: Value, ordinary: bool = False) -> Value:
        """Returns the square root. `ordinary` promises x < 8e37, and saves five nodes."""
        if ordinary or x.is_constant:
            return self._unary("SquareRoot", torch.sqrt, x)
        wide = self.cast(x, torch.float32)
        root = self.sqrt(self.clamp(wide * 0.0625, max=_MAX / 16), ordinary=True) * 4
        return self.cast(self._keeping_inf(root, wide), x.dtype)

    def rsqrt(self, x: Value, ordinary: bool = False) -> Value:
        """Returns 1 / sqrt(x). `ordinary` promises that x is above 0 and below 8e37."""
        if ordinary or x.is_constant:
            return self._unary("ReciprocalSquareRoot", torch.rsqrt, x)
        return self.cast(1 / self.sqrt(self.cast(x, torch.float32)), x.dtype)

    def exp(self, x: Value) -> Value:
        """Returns e ** x."""
        return self._keeping_nan(self._unary("Exp", torch.exp, x), x)

    def log(self, x: Value, ordinary: bool = False) -> Value:
        """Returns the natural logarithm. `ordinary` promises that x is below 2e38, and not NaN."""
        if ordinary or x.is_constant:
            return self._unary("Log", torch.log, x)
        # Without AVX-512, the kernel gives about 88 for NaN and for anything above 2e38.
        wide = self.cast(x, torch.float32)
        factors = self.clamp(wide, max=2.0**100), self.clamp(wide * 2.0**-100, 1, 2.0**28)
        first, second = (self.log(factor, ordinary=True) for factor in factors)
        return self.cast(self._keeping_inf(first + second, wide), x.dtype)

    def log1p(self, x: Value) -> Value:
        """Returns log(1 + x) for x from 0 to 1, and keeps the digits of a tiny x."""
        total = x + 1
        return self.log(total, ordinary=True) - (total - 1 - x) / total

    def sin(self, x: Value) -> Value:
        """Returns the sine."""
        return self._unary("Sin", torch.sin, x)

    def cos(self, x: Value) -> Value:
        """Returns the cosine."""
        return self._unary("Cos", torch.cos, x)

    def tanh(self, x: Value) -> Value:
        """Returns the hyperbolic tangent."""
        return self._unary("Tanh", torch.tanh, x)

    def sigmoid(self, x: Value) -> Value:
        """Returns 1 / (1 + exp(-x))."""
        if half.runs_in_half("Sigmoid", x.tensor):
            return self._unary("Sigmoid", torch.sigmoid, x)
        wide = self.cast(x, torch.float32)
        if not _is_activation(wide.tensor):  # The AVX-512 kernel gives NaN from 1e26 on.
            wide = self.clamp(wide, -200, 200)
        return self.cast(self._unary("Sigmoid", torch.sigmoid, wide), x.dtype)

    def gelu(self, x: Value, approximate: str = "none") -> Value:
        """As F.gelu."""
        kind = "ApproxGelu" if approximate == "tanh" else "Gelu"
        return self._unary(kind, partial(F.gelu, approximate=approximate), x)

    def hardswish(self, x: Value) -> Value:
        """As F.hardswish."""
        return self._unary("Hardswish", F.hardswish, x)

    def elu(self, x: Value, alpha: float = 1.0) -> Value:
        """As F.elu, for a positive alpha."""
        self.require(1e-37 < self.fixed(alpha, "alpha") < _MAX, "its alpha is not positive")
        return self._unary("ELU", partial(F.elu, alpha=alpha), x, alpha=float(alpha))

    def leaky_relu(self, x: Value, slope: Operand) -> Value:
        """Returns x where it is positive, and else x * slope. The slope may be a value."""
        if isinstance(slope, Value):
            return self._binary("PReLU", lambda a, b: torch.where(a > 0, a, a * b), x, slope)
        self.require(math.isfinite(self.fixed(slope, "slope")), "its slope is not finite")
        compute = partial(F.leaky_relu, negative_slope=slope)
        return self._unary("LeakyReLU", compute, x, negative_slope=float(slope))

    def _keeping_nan(self, result: Value, *sources: Value) -> Value:
        for source in sources:
            result += self.clamp(source, 0, 0)
        return result

    def _keeping_inf(self, result: Value, source: Value) -> Value:
        """The result, or the source where that is +inf or NaN."""
        return result - self.clamp(_MAX - source, max=0)

    def _unary(
        self, kind: str, compute: Compute, x: Value, exact: bool = False, **attributes: Any
    ) -> Value:
        """Unless the kernel is `exact`, its float16 form is inaccurate or loses NaN."""
        self._floats(x)
        wide = x if exact or half.runs_in_half(kind, x.tensor) else self.cast(x, torch.float32)
        tensor = wide.tensor
        result = self._layout.folded(compute, [tensor], tensor.shape)
        result = result or self._layout.node(kind, [tensor], tensor.shape, **attributes)
        return self.cast(self._value(result, wide.order), x.dtype)

    def _binary(
        self, kind: str, compute: Compute, a: Operand, b: Operand, neutral: int | None = None
    ) -> Value:
        values = [v for v in (a, b) if isinstance(v, Value)]
        # As in PyTorch, a tensor with axes decides the dtype over one without.
        lead = next((v for v in values if v.ndim and v.dtype.is_floating_point), None)
        lead = lead or next((v for v in values if v.dtype.is_floating_point), values[0])
        self._floats(lead)
        if isinstance(a, Value) and not isinstance(b, Value) and b == neutral:
            return a
        is_half = lead.dtype == torch.float16 and all(_is_half(kind, v) for v in (a, b))
        is_computed = not all(v.is_constant for v in values)
        dtype = torch.float16 if is_half and is_computed else torch.float32
        operands = [self._as_operand(v, lead, dtype) for v in (a, b)]
        rank = max(v.ndim for v in operands)
        order = tuple(range(rank))
        if any(v.order != tuple(range(v.ndim)) for v in operands if not v.is_constant):
            operands = [self._raised(v, rank) for v in operands]
            order = self._shared_order(operands)
        tensors = [self._dense(v, order if v.ndim == rank else None) for v in operands]
        # ExecuTorch's weight cache crashes on a float16 constant that XNNPACK widens at load.
        tensors = [
            t if t.dtype == dtype else self._layout.node("Convert", [t], t.shape, dtype)
            for t in tensors
        ]
        shape = broadcast(tensors[0].shape, tensors[1].shape)
        result = self._layout.folded(compute, tensors, shape) or self._layout.node(
            kind, tensors, shape
        )
        return self.cast(self._value(result, order), lead.dtype)

    def _as_operand(self, operand: Operand, lead: Value, dtype: torch.dtype) -> Value:
        """A constant is float32."""
        if not isinstance(operand, Value):
            self.require(not isinstance(operand, complex), "an operand is complex")
            return self.constant(operand)
        if operand.ndim and operand.dtype.is_floating_point:
            self._floats(operand, lead)
        return self.cast(operand, torch.float32 if operand.is_constant else dtype)
