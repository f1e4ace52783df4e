"""The techniques that narrow activations: to 8 bits with a fixed range, or to float16."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torchao.quantization.pt2e.observer import HistogramObserver

from xnnconfigs import Activation, Case, Technique, technique
from xnnconfigs.configs.quantized import activations, convolutions

_BINS, _LOWEST, _HIGHEST = 1024, -128, 127
_HALF = torch.finfo(torch.float16)
_HEADROOM = 8  # For inputs that are larger than the samples, and for a sum on its way.


class StaticInt8(Technique):
    """Passes 8-bit activations between "int8" convolutions. It needs samples.

    Each range is the one with the least squared error. A tensor that would lose too much in 8 bits
    stays float.
    """

    def __init__(self) -> None:
        self._observers: dict[Activation, HistogramObserver] = defaultdict(
            lambda: HistogramObserver(
                _BINS, dtype=torch.int8, quant_min=_LOWEST, quant_max=_HIGHEST, eps=2**-40
            )
        )

    def observe(self, activation: Activation, x: Tensor) -> None:
        if activation.kind == "static":
            self._observers[activation](x)

    def range(self, activation: Activation) -> tuple[float, float] | None:
        observer = self._observers.pop(activation, None)
        if observer is None or not observer.max_val.isfinite():
            return None
        scale, zero_point = map(float, observer.calculate_qparams())
        low, high = min(observer.min_val.item(), 0), max(observer.max_val.item(), 0)
        # The histogram cannot tell its last bin from the limit, where a clamp puts many values.
        if math.isclose((high - low) / (_HIGHEST - _LOWEST), scale, rel_tol=2 / _BINS):
            return low, high
        return (_LOWEST - zero_point) * scale, (_HIGHEST - zero_point) * scale


class HalfMath(Technique):
    """Computes float32 layers, and the ops between them, in float16. It is off by default.

    That about halves their work on a recent phone. Inputs and outputs stay float32. So does a
    tensor that overflows or loses too much on the samples, or else on the example.
    """

    def __init__(self) -> None:
        self._peaks: dict[Activation, float] = defaultdict(float)

    def observe(self, activation: Activation, x: Tensor) -> None:
        if activation.kind == "half" and x.numel():
            peak = x.abs().max().nan_to_num(math.inf, math.inf).item()
            self._peaks[activation] = max(self._peaks[activation], peak)

    def fits_half(self, activation: Activation) -> bool:
        peak = self._peaks[activation]
        return not peak or _HALF.tiny * _HEADROOM < peak < _HALF.max / _HEADROOM


static_int8 = technique(name="static_int8", requires=["fake_quantize", "static_convolution"])(
    StaticInt8
)
half_math = technique(name="half_math", default=False)(HalfMath)


# Cases.


def _block() -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8))


@static_int8.cases
@activations.fake_quantize.cases
@convolutions.static_convolution.cases
def _static_int8() -> Iterator[Case]:
    x, *samples = torch.randn(5, 1, 4, 16, 16)
    options = {"quantize": "int8", "calibration": samples}
    yield Case(_block(), x, nodes={"Convert": 2, "Clamp": 0}, options=options, max_loss=1e-3)


@half_math.cases
def _half_math() -> Iterator[Case]:
    yield Case(_block(), torch.randn(1, 4, 16, 16), nodes={"Convert": 2}, max_loss=1e-5)
