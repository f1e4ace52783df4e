"""The XNNPACK graph before it has ids: tensors that point at the nodes that make them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from xnnconfigs.sizes import Shape


@dataclass(frozen=True, eq=False)
class WeightScales:
    """Symmetric quantization of a [rows, columns] weight, by row or by group within a row."""

    scales: torch.Tensor | None
    bits: int
    group_size: int | None


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: torch.dtype
    producer: "Op | None" = None
    is_constant: bool = False
    data: torch.Tensor | None = None  # A dry run does not see the weights.
    shared: bool = False  # Others read this constant, so a changed copy would add to the file.
    external_file: str | None = None
    weight_scales: WeightScales | None = None
    row_quantized: bool = False
    declaration: Any = None  # What an upstream visitor declared for it.


@dataclass(eq=False)
class Op:
    kind: str  # The schema's class name, without "XNN".
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]
    turn: int
    debug_handle: int
    clamp: tuple[float, float] | None = None


@dataclass
class Graph:
    """Makes nodes, and hands back an earlier one when the same is asked for again."""

    debug_handle: int = 0
    _made: dict[Any, Tensor] = field(default_factory=dict)
    _turns: Any = field(default_factory=itertools.count)

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        output: Tensor,
        clamp: tuple[float, float] | None = None,
        **attributes: Any,
    ) -> Tensor:
        key = (kind, *inputs, clamp, output.dtype, id(output.declaration), repr(attributes))
        if key not in self._made:
            self._made[key] = output
            self.connect(kind, inputs, [output], attributes, clamp)
        return self._made[key]

    def connect(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        outputs: list[Tensor],
        attributes: dict[str, Any],
        clamp: tuple[float, float] | None = None,
    ) -> None:
        op = Op(
            kind, list(inputs), outputs, attributes, next(self._turns), self.debug_handle, clamp
        )
        for output in outputs:
            output.producer = op

    def constant(self, data: torch.Tensor) -> Tensor:
        tensor = Tensor(tuple(data.shape), data.dtype, is_constant=True, data=data)
        if data.numel() != 1:
            return tensor
        return self._made.setdefault((repr(data.item()), data.dtype, data.dim()), tensor)


def ops_behind(outputs: Iterable[Tensor]) -> list[Op]:
    """The nodes that the outputs need, in the order in which they were made."""
    found: set[Op] = set()
    pending: list[Tensor | None] = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor and tensor.producer and tensor.producer not in found:
            found.add(tensor.producer)
            pending += tensor.producer.inputs
    return sorted(found, key=lambda op: op.turn)
