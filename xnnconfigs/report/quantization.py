"""What the user is told of quantized layers that XNNPACK has no kernel for."""

from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.core.errors import LoweringError, printable, warn
from xnnconfigs.core.refusal import Cause
from xnnconfigs.report.model import Leftover, NearMiss

_OPS = ("torchao.", "quantized_decomposed.")


def warn_of_float8(program: ExportedProgram) -> None:
    held = [x for node in program.graph.find_nodes(op="placeholder") for x in fx.tensors(node)]
    if count := sum(x.is_floating_point() and x.dtype.itemsize == 1 for x in held):
        warn(
            f"XNNPACK has no 8-bit floats, so {count} such weight(s) are stored in float32, at "
            'four times their size. For a small file, lower the float model with quantize="int8".'
        )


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
