"""When a float16 op runs in float16. Each that is widened costs two more passes over a tensor."""

import torch

from xnnconfigs.builder.graph import Tensor

_HALF = torch.finfo(torch.float16)
_MOST_STEPS = 24
_ACTIVATIONS = ("Clamp", "Sigmoid", "Hardswish", "LeakyReLU", "Tanh", "Gelu", "ApproxGelu")
_DROPPING_NAN = (
    *("Conv2d", "DepthwiseConv2d", "FullyConnected", "BatchMatrixMultiply", "MaxPooling2d"),
    *_ACTIVATIONS,
)


def runs_in_half(kind: str, x: Tensor) -> bool:
    """On x86-64 an activation's float16 kernel drops NaN, so it must follow one that does."""
    if kind not in _ACTIVATIONS or x.dtype != torch.float16:
        return False
    pending = [x]
    for _ in range(_MOST_STEPS):
        maker = pending.pop().producer
        if maker is None:
            return False
        if maker.kind not in _DROPPING_NAN or maker.outputs[0].dtype != torch.float16:
            pending += [operand for operand in maker.inputs if operand and not operand.is_constant]
        if not pending:
            return True
    return False


def fits_half(kind: str, number: float) -> bool:
    """A factor may be rounded. A term may not, since the other term could cancel its digits."""
    if kind in ("Multiply", "Div") and _HALF.tiny <= abs(number) <= _HALF.max:
        return True
    return torch.tensor(number, dtype=torch.float16).item() == number
