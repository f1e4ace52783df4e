"""Turns the float nodes between a dequantize and a quantize into 8-bit ones.

    int8 -> Convert -> Conv2d -> Clamp -> Convert -> int8   becomes   int8 -> Conv2d -> int8

So a lowering, also a plugin's, is written once and in float. What has no 8-bit kernel stays as it
is, between its two Converts.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from xnnconfigs.analysis import int8_kernels
from xnnconfigs.builder.graph import Op, Tensor, declared, ops_behind
from xnnconfigs.core.qparams import QParams
from xnnconfigs.pipeline.serialize.int8_filters import static_parameters

_GATES = {"Sigmoid": QParams.between(0, 1), "Tanh": QParams(1 / 127, 0)}
_LONGEST_CHAIN = 7  # XNNPACK joins up to 10 nodes into one lookup table, with their Converts.
_DEEPEST = 32
_LEAST_RATIO = {"Add": 2**-10, "Subtract": 2**-10, "Multiply": 2**-16}
_MOST_RATIO = 255


def use_int8_kernels(outputs: Collection[Tensor]) -> None:
    ops = ops_behind(outputs)
    if any(op.outputs[0].grid for op in ops):
        fuser = _Fuser(Counter([*outputs, *(t for op in ops for t in set(op.inputs) if t)]))
        for op in ops:
            fuser.visit(op)


class _Fuser:
    def __init__(self, readers: Counter[Tensor]) -> None:
        self._readers = readers
        self._exact: dict[Tensor | None, Tensor] = {}
        """For a float tensor, the 8-bit one that holds the same numbers."""
        self._turns = itertools.count()
        self._debug_handle = 0

    def visit(self, op: Op) -> None:
        source, result, self._debug_handle = op.inputs[0], op.outputs[0], op.debug_handle
        assert source
        if op.kind == "Convert" and source.grid and result.dtype == torch.float32:
            maker = source.producer
            is_copy = maker and maker.kind == "Copy"
            op.inputs = maker.inputs[:] if maker and is_copy else op.inputs
            self._exact[result] = op.inputs[0] or source
        elif op.kind == "Convert" and result.grid and source.dtype == torch.float32:
            if fused := self._fused(source, result.grid, 0):
                op.kind, op.inputs = "Copy", [fused]
        elif moved := self._moved_exactly(op):
            op.kind, op.inputs, op.attributes = "Convert", [moved], {}
            self._exact[result] = moved
        op.turn = next(self._turns)

    def _moved_exactly(self, op: Op) -> Tensor | None:
        sources = [self._exact.get(tensor) for tensor in _moved_by(op)]
        grids = {source and source.grid for source in sources}
        grid = grids.pop() if len(grids) == 1 else None
        return self._moving(op, sources, grid) if grid else None

    def _quantized(self, tensor: Tensor, grid: QParams, depth: int) -> Tensor:
        return self._fused(tensor, grid, depth + 1) or self._converted(tensor, grid)

    def _fused(self, tensor: Tensor, grid: QParams, depth: int) -> Tensor | None:
        """The tensor on this grid, from 8-bit nodes. None if a Convert of it is the best."""
        op = tensor.producer
        if exact := self._exact.get(tensor):
            # A pair of Converts becomes a lookup table. One alone has a multiplier of 8 bits.
            return exact if exact.grid == grid else self._converted(self._converted(exact), grid)
        if not op or self._readers[tensor] > 1 or depth > _DEEPEST:
            return None
        operands = [self._exact.get(operand) for operand in op.inputs]
        if chain := self._chain(tensor):
            return self._converted(chain, grid)
        if op.kind in int8_kernels.CLAMPS.nodes and op.clamp and op.inputs[0]:
            inner = self._fused(op.inputs[0], grid, depth + 1)
            low, high = op.clamp[0] - grid.scale / 2, op.clamp[1] + grid.scale / 2
            is_needless = low <= grid.low and grid.high <= high
            return inner if is_needless or not inner else self._like(op, [inner], grid)
        if moved := _moved_by(op):
            sources = [self._quantized(each, grid, depth) for each in moved]
            return self._moving(op, sources, grid)
        if op.kind in int8_kernels.BINARY.nodes:
            return self._binary(op, operands, grid, depth)
        x = operands[0]
        if not x or not x.grid:
            return None
        if op.kind in int8_kernels.WEIGHTED.nodes and (
            parameters := static_parameters(op, x.grid, grid)
        ):
            return self._like(op, [x, *parameters], grid)
        resizes = op.kind in int8_kernels.RESIZES.nodes and x.grid == grid
        return self._like(op, [x], grid) if resizes or op.kind in int8_kernels.POOLS.nodes else None

    def _binary(
        self, op: Op, operands: list[Tensor | None], grid: QParams, depth: int
    ) -> Tensor | None:
        for index, tensor in enumerate(op.inputs):
            # `x * sigmoid(x)` is one lookup table only if its two factors have 8 bits.
            gate = _GATES.get(tensor.producer.kind) if tensor and tensor.producer else None
            if tensor and gate and op.kind == "Multiply" and operands[1 - index]:
                operands[index] = self._fused(tensor, gate, depth + 1)
        scales = [operand.grid.scale for operand in operands if operand and operand.grid]
        if len(scales) < 2:
            return None
        scales = [scales[0] * scales[1]] if op.kind == "Multiply" else scales
        fits = all(_LEAST_RATIO[op.kind] < scale / grid.scale < _MOST_RATIO for scale in scales)
        return self._like(op, operands, grid) if fits else None

    def _chain(self, tensor: Tensor) -> Tensor | None:
        """A private copy of the elementwise nodes from an 8-bit tensor to this one."""
        steps: list[Op] = []
        while tensor not in self._exact:
            op = tensor.producer
            if not op or op.kind not in int8_kernels.LOOKUPS.nodes or len(steps) == _LONGEST_CHAIN:
                return None
            varied = [operand for operand in op.inputs if operand and not _is_number(operand)]
            if len(varied) != 1 or varied[0].shape != tensor.shape:
                return None
            steps.append(op)
            tensor = varied[0]
        result = self._converted(self._exact[tensor])
        for op in reversed(steps):
            result = self._like(op, [t if t and _is_number(t) else result for t in op.inputs], None)
        return result

    def _moving(self, op: Op, sources: Sequence[Tensor | None], grid: QParams) -> Tensor:
        ones = op.inputs[1] if op.kind == "Multiply" else None
        if ones:
            data = bytes([1]) * torch.Size(ones.shape).numel()
            unit = replace(declared(QParams(1.0, 0)), data=data)
            sources = [*sources, Tensor(ones.shape, torch.int8, declaration=unit)]
        return self._like(op, sources, grid)

    def _converted(self, tensor: Tensor, grid: QParams | None = None) -> Tensor:
        return self._like(Op("Convert", [], [tensor], {}, 0, self._debug_handle), [tensor], grid)

    def _like(self, op: Op, inputs: Sequence[Tensor | None], grid: QParams | None) -> Tensor:
        """The same node on other operands. Without a grid, its result is float."""
        result = Tensor(op.outputs[0].shape, torch.int8 if grid else torch.float32)
        result.declaration = declared(grid) if grid else None
        result.producer = replace(op, inputs=list(inputs), outputs=[result], turn=next(self._turns))
        return result


def _is_number(tensor: Tensor) -> bool:
    return tensor.data is not None and tensor.data.numel() == 1


def _moved_by(op: Op) -> list[Tensor]:
    """The operands of a float node that only copies or picks their elements."""
    operands = [tensor for tensor in op.inputs if tensor]
    if op.outputs[0].dtype != torch.float32 or op.attributes.get("padding_value"):
        return []
    if op.kind == "Multiply":  # With ones, it is how a lowering expands.
        factors = operands[1].data
        return operands[:1] if factors is not None and bool((factors == 1).all()) else []
    return operands if op.kind in int8_kernels.MOVES.nodes else []
