"""What keeps constants right when a phone loads the file, with XNNPACK's weight cache on."""

import hashlib

from xnnconfigs.builder.graph import Op, Tensor
from xnnconfigs.core.dtypes import raw

_FILTER, _BIAS = 1, 2
_PACKING = ("FullyConnected", "Conv2d", "DepthwiseConv2d", "ConvTranspose2d")
SEAL_BYTES = 16


def is_stored(tensor: Tensor | None) -> bool:
    if tensor and tensor.declaration:
        return tensor.declaration.data is not None and not tensor.producer
    return tensor is not None and tensor.data is not None


def is_filter(op: Op, index: int) -> bool:
    return index == _FILTER and op.kind in _PACKING


def is_packed(op: Op, index: int) -> bool:
    """Whether the runtime copies this input at load, and then frees it."""
    if op.kind not in _PACKING or index not in (_FILTER, _BIAS):
        return False
    return is_stored(op.inputs[index])


def seal(op: Op, index: int, tensor: Tensor) -> bytes:
    """What is appended to a constant's bytes: a digest of all else that its packing depends on.

    The weight cache spans the process, and knows a packed weight by the name of its bytes alone.
    A new name would not do, since the file stores equal bytes once. A float matrix gets one seal
    however it is read, so that it is stored once too.
    """
    if not is_stored(tensor):
        return b""
    if not is_filter(op, index) and len(tensor.shape) != 2:
        return b""
    facts: list[object] = [tensor.shape, *_numbers(tensor)]
    if is_filter(op, index) and op.kind != "FullyConnected":
        facts += [op.kind, sorted(op.attributes.items())]
    elif is_filter(op, index) and op.attributes.get("flags"):
        facts.append(op.attributes["flags"])
    if is_filter(op, index):
        others = [t for t in (op.inputs[0], *op.inputs[_BIAS:], *op.outputs) if t]
        facts += [_numbers(t) for t in others if t.declaration or t.dtype != tensor.dtype]
    return hashlib.sha256(repr(facts).encode()).digest()[:SEAL_BYTES]


def _numbers(tensor: Tensor) -> list[object]:
    """How a tensor's bytes stand for numbers."""
    if declared := tensor.declaration:
        return [declared.datatype, declared.parameters, declared.scales]
    if (form := tensor.quantization) and form.scales is not None:
        return [form.bits, form.group_size, hashlib.sha256(raw(form.scales)).hexdigest()]
    return [tensor.dtype]
