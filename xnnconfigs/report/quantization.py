"""The error for a quantized layer that neither XNNPACK nor a fallback kernel can run."""

from xnnconfigs.core.errors import LoweringError
from xnnconfigs.core.refusal import Cause
from xnnconfigs.core.text import printable
from xnnconfigs.report.model import Leftover, NearMiss

_OPS = ("torchao.", "quantized_decomposed.")


def stray_quantization(leftovers: list[Leftover]) -> list[Leftover]:
    return [n for n in leftovers if not n.has_kernel and n.op.startswith(_OPS)]


def fail_on_stray_quantization(leftovers: list[Leftover], misses: list[NearMiss]) -> None:
    stray = stray_quantization(leftovers)
    if not stray:
        return
    causes: list[Leftover | NearMiss] = [m for m in misses if m.cause is Cause.QUANTIZATION]
    first = (causes or stray)[0]
    layer = f"the layer {first.module!r}" if first.module else first.source or first.op
    message = f"Cannot lower {layer}: {first.reason}. {first.advice}"
    if others := {cause.module for cause in causes} - {first.module}:
        message += f" {len(others)} more layer(s) cannot be lowered either."
    raise LoweringError(printable(message))
