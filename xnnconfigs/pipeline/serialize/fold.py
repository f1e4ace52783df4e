"""Moves constant scales and offsets into the float32 weights of a neighbouring matmul.

Each one folded saves a pass over an activation: attention's scale, a norm's weight and bias,
a layer scale, a batch norm after a convolution.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from xnnconfigs.builder.graph import Op, Tensor, ops_behind

_CHANNEL_AXIS = {"FullyConnected": 0, "Conv2d": 0, "ConvTranspose2d": 0, "DepthwiseConv2d": 3}
# Beyond these, a folded scale could overflow or vanish where the original order does not.
_LEAST_SCALE, _MOST_SCALE = 1e-20, 1e4
# A matmul's sum starts at its bias, so each term is rounded to the bias's digits.
_MOST_OFFSET = 64


@dataclass(frozen=True)
class _Affine:
    """`operand * constant` or `operand + constant`, with one constant for each channel."""

    op: Op
    operand: Tensor
    constant: torch.Tensor

    @property
    def scales(self) -> bool:
        return self.op.kind == "Multiply"


def fold_into_weights(outputs: Iterable[Tensor]) -> None:
    ops, folder = ops_behind(outputs), _Folder(outputs)
    remaining = [op for op in ops if not folder.fold_backward(op)]
    for op in reversed(remaining):
        folder.fold_forward(op)


class _Folder:
    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self._readers: dict[Tensor | None, list[Op | None]] = defaultdict(list)
        for op in ops_behind(outputs):
            for tensor in op.inputs:
                self._readers[tensor].append(op)
        for tensor in outputs:
            self._readers[tensor].append(None)  # The caller.

    def fold_backward(self, op: Op) -> bool:
        affine = _affine(op)
        matmul = self._matmul_before(affine) if affine else None
        if not affine or not matmul:
            return False
        weight, bias = _parameters(matmul)
        if _is_quantized(matmul):
            _fold_into_quantized(matmul, affine, bias)
        elif affine.scales:
            along = [1] * weight.dim()
            along[_CHANNEL_AXIS[matmul.kind]] = -1
            _store(matmul, weight * affine.constant.reshape(along), bias * affine.constant)
        else:
            _store(matmul, weight, bias + affine.constant)
        last = affine.operand.producer
        assert last
        last.outputs = op.outputs
        op.outputs[0].producer = last
        return True

    def fold_forward(self, op: Op) -> None:
        affine = _affine(op)
        matmuls = self._matmuls_after(op.outputs[0], affine.scales) if affine else None
        if not affine or not matmuls:
            return
        # An offset may cancel its operand, which must happen before the matmul rounds it.
        if not affine.scales and not _follows_a_norm(affine.operand):
            return
        for matmul in matmuls:
            weight, bias = _parameters(matmul)
            if affine.scales:
                _store(matmul, weight * affine.constant, bias)
            else:
                _store(matmul, weight, bias + weight @ affine.constant.expand(weight.shape[1]))
        self._bypass(affine)

    def _matmul_before(self, affine: _Affine) -> Op | None:
        source: Tensor | None = affine.operand
        while source and source.producer and len(self._readers[source]) == 1:
            maker = source.producer
            if self._can_change(maker) or _takes_quantized(maker, affine):
                return maker
            moves = maker.kind in ("StaticReshape", "StaticTranspose")
            if not _keeps_rows(maker) and not (moves and affine.constant.numel() == 1):
                break
            source = maker.inputs[0]
        return None

    def _matmuls_after(self, tensor: Tensor, scales: bool) -> list[Op] | None:
        """All readers of a tensor, if each is a matmul over its last axis."""
        found: list[Op] = []
        for reader in self._readers[tensor]:
            if reader and _keeps_rows(reader):
                further = self._matmuls_after(reader.outputs[0], scales)
                if further is None:
                    return None
                found += further
            elif reader and _absorbs(reader, scales) and self._can_change(reader):
                found.append(reader)
            else:
                return None
        return found

    def _can_change(self, op: Op) -> bool:
        if op.kind not in _CHANNEL_AXIS or op.clamp:
            return False
        weight, bias = op.inputs[1:3]
        if not weight or weight.data is None or weight.data.dtype != torch.float32:
            return False
        # Other programs, such as a LoRA adapter's, find a .ptd's weights by their contents.
        if weight.external_file or weight.widened_from:
            return False
        if weight.shared or len(self._readers[weight]) > 1:
            return False
        return not bias or bias.data is not None

    def _bypass(self, affine: _Affine) -> None:
        result, operand = affine.op.outputs[0], affine.operand
        readers = self._readers.pop(result)
        for reader in filter(None, readers):
            reader.inputs = [operand if tensor is result else tensor for tensor in reader.inputs]
        self._readers[operand] = [r for r in self._readers[operand] if r is not affine.op] + readers


def _affine(op: Op) -> _Affine | None:
    if op.kind not in ("Multiply", "Add") or op.clamp or op.outputs[0].dtype != torch.float32:
        return None
    for operand, constant in (op.inputs, op.inputs[::-1]):
        if not operand or not constant or constant.data is None:
            continue
        data = constant.data
        along_last = data.numel() == 1 or data.numel() == data.shape[-1]
        if operand.shape == op.outputs[0].shape and along_last and _is_moderate(op, data):
            return _Affine(op, operand, data.reshape(-1))
    return None


def _is_moderate(op: Op, data: torch.Tensor) -> bool:
    sizes = data.abs()
    if op.kind == "Add":
        return bool(sizes.max() <= _MOST_OFFSET)
    return bool(((sizes == 0) | ((sizes > _LEAST_SCALE) & (sizes < _MOST_SCALE))).all())


def _follows_a_norm(tensor: Tensor) -> bool:
    """Whether it is a norm's result, perhaps reshaped and scaled."""
    while not tensor.normalized and tensor.producer:
        maker, affine = tensor.producer, _affine(tensor.producer)
        if affine and affine.scales:
            tensor = affine.operand
        elif maker.kind in ("StaticReshape", "StaticTranspose") and maker.inputs[0]:
            tensor = maker.inputs[0]
        else:
            break
    return tensor.normalized


def _is_quantized(matmul: Op) -> bool:
    return any(tensor and tensor.quantization for tensor in matmul.inputs)


def _takes_quantized(op: Op, affine: _Affine) -> bool:
    """Whether a quantized linear's per-channel scales, and its bias, can take the constant in."""
    weight = op.inputs[1] if op.kind == "FullyConnected" else None
    if not weight or not weight.quantization or weight.shared or weight.external_file:
        return False
    if affine.scales:  # Scales must stay positive, and those of groups have only 8 bits.
        return not weight.quantization.group_size and bool((affine.constant > 0).all())
    rows = op.inputs[0]
    return rows is not None and rows.is_dynamically_quantized  # Else the kernel scales its bias.


def _fold_into_quantized(op: Op, affine: _Affine, bias: torch.Tensor) -> None:
    weight = op.inputs[1]
    assert weight and weight.quantization and weight.quantization.scales is not None
    if affine.scales:
        scales = weight.quantization.scales * affine.constant[:, None]
        op.inputs[1] = replace(weight, quantization=replace(weight.quantization, scales=scales))
    bias = bias * affine.constant if affine.scales else bias + affine.constant
    if bias.any() or op.inputs[2]:
        op.inputs[2] = Tensor(tuple(bias.shape), bias.dtype, is_constant=True, data=bias)


def _absorbs(matmul: Op, scales: bool) -> bool:
    """A convolution's padding gets no offset, so it can take in only a scale."""
    is_plain_convolution = matmul.kind == "Conv2d" and matmul.attributes["groups"] == 1
    return matmul.kind == "FullyConnected" or (scales and is_plain_convolution)


def _keeps_rows(op: Op) -> bool:
    source = op.inputs[0]
    if op.kind != "StaticReshape" or not source:
        return False
    return source.shape[-1:] == op.outputs[0].shape[-1:]


def _parameters(op: Op) -> tuple[torch.Tensor, torch.Tensor]:
    weight, bias = op.inputs[1:3]
    assert weight and weight.data is not None
    if bias and bias.data is not None:
        return weight.data, bias.data
    return weight.data, torch.zeros(weight.shape[_CHANNEL_AXIS[op.kind]])


def _store(op: Op, weight: torch.Tensor, bias: torch.Tensor) -> None:
    old = op.inputs[1]
    assert old
    op.inputs[1] = replace(old, data=weight)
    op.inputs[2] = replace(old, data=bias, shape=tuple(bias.shape)) if bias.any() else None
