"""Moves constant scales and offsets into the float32 weights of a neighbouring product.

Each one folded saves a pass over an activation: attention's scale, a norm's weight and bias,
a layer scale, a batch norm after a convolution.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from xnnconfigs.builder.graph import Op, Tensor, ops_behind

_CHANNEL_AXIS = {"FullyConnected": 0, "Conv2d": 0, "ConvTranspose2d": 0, "DepthwiseConv2d": 3}
_LIMIT = 1e4  # Beyond it, a folded factor could overflow where the original order does not.


def fold_into_weights(outputs: Iterable[Tensor]) -> None:
    ops = ops_behind(outputs)
    readers: dict[Tensor | None, list[Op | None]] = defaultdict(list)
    for op in ops:
        for tensor in op.inputs:
            readers[tensor].append(op)
    for tensor in outputs:
        readers[tensor].append(None)
    remaining = [op for op in ops if not _fold_backward(op, readers)]
    for op in reversed(remaining):
        _fold_forward(op, readers)


def _affine(op: Op) -> tuple[Tensor, torch.Tensor] | None:
    """The operand and the constant of `x * c` or `x + c`, if c varies along the last axis alone."""
    if op.kind not in ("Multiply", "Add") or op.clamp or op.outputs[0].dtype != torch.float32:
        return None
    for operand, constant in (op.inputs, op.inputs[::-1]):
        data = constant.data if constant else None
        if operand and data is not None and operand.shape == op.outputs[0].shape:
            along_last = data.numel() == 1 or data.numel() == data.shape[-1]
            if along_last and data.abs().max() < _LIMIT:
                return operand, data.reshape(-1)
    return None


def _can_change(op: Op | None, readers: dict[Tensor | None, list[Op | None]]) -> bool:
    if not op or op.kind not in _CHANNEL_AXIS or op.clamp:
        return False
    weight, bias = op.inputs[1:3]
    if not weight or weight.data is None or weight.data.dtype != torch.float32:
        return False
    return not weight.shared and len(readers[weight]) <= 1 and (not bias or bias.data is not None)


def _parameters(op: Op) -> tuple[torch.Tensor, torch.Tensor]:
    weight, bias = op.inputs[1:3]
    assert weight and weight.data is not None
    zeros = torch.zeros(weight.shape[_CHANNEL_AXIS[op.kind]])
    return weight.data, zeros if not bias or bias.data is None else bias.data


def _store(op: Op, weight: torch.Tensor, bias: torch.Tensor) -> None:
    old = op.inputs[1]
    assert old
    op.inputs[1] = replace(old, data=weight)
    op.inputs[2] = replace(old, data=bias, shape=tuple(bias.shape)) if bias.any() else None


def _bypass(op: Op, operand: Tensor, readers: dict[Tensor | None, list[Op | None]]) -> None:
    result = op.outputs[0]
    for reader in filter(None, readers[result]):
        reader.inputs = [operand if tensor is result else tensor for tensor in reader.inputs]
    readers[operand] = [r for r in readers[operand] if r is not op] + readers.pop(result)


def _fold_backward(op: Op, readers: dict[Tensor | None, list[Op | None]]) -> bool:
    if not (found := _affine(op)):
        return False
    operand, constant = found
    source: Tensor | None = operand
    while source and source.producer and len(readers[source]) == 1:
        maker = source.producer
        if _can_change(maker, readers):
            weight, bias = _parameters(maker)
            if op.kind == "Multiply":
                along = [-1 if d == _CHANNEL_AXIS[maker.kind] else 1 for d in range(weight.dim())]
                _store(maker, weight * constant.reshape(along), bias * constant)
            else:
                _store(maker, weight, bias + constant)
            operand.producer.outputs = op.outputs  # type: ignore[union-attr]
            op.outputs[0].producer = operand.producer
            return True
        source = maker.inputs[0]
        moves = maker.kind in ("StaticReshape", "StaticTranspose") and constant.numel() == 1
        if not moves and not _keeps_rows(maker):
            break
    return False


def _keeps_rows(op: Op) -> bool:
    source = op.inputs[0]
    return op.kind == "StaticReshape" and bool(
        source and source.shape[-1:] == op.outputs[0].shape[-1:]
    )


def _products_after(
    tensor: Tensor, readers: dict[Tensor | None, list[Op | None]]
) -> list[Op] | None:
    """All readers of a tensor, if each is a linear that takes it as rows."""
    found: list[Op] = []
    for reader in readers[tensor]:
        if reader and _keeps_rows(reader):
            further = _products_after(reader.outputs[0], readers)
            if further is None:
                return None
            found += further
        elif reader and reader.kind == "FullyConnected" and _can_change(reader, readers):
            found.append(reader)
        else:
            return None
    return found


def _fold_forward(op: Op, readers: dict[Tensor | None, list[Op | None]]) -> None:
    found = _affine(op)
    if not found or not (products := _products_after(op.outputs[0], readers)):
        return
    operand, constant = found
    # A large offset may cancel its operand, which must happen before the product rounds it.
    if op.kind == "Add" and not (operand.producer and operand.producer.kind == "Multiply"):
        return
    for product in products:
        weight, bias = _parameters(product)
        if op.kind == "Multiply":
            _store(product, weight * constant, bias)
        else:
            _store(product, weight, bias + weight @ constant.expand(weight.shape[1]))
    _bypass(op, operand, readers)
