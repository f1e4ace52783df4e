"""The XNNPACK graph before it has ids: tensors that point at the nodes that make them."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import (
    PerTensorQuant,
    XNNDatatype,
    XNNQuantParams,
)

from xnnconfigs.core.qparams import QParams
from xnnconfigs.core.sizes import Shape


@dataclass(frozen=True, eq=False)
class Quantization:
    """How the integers of a tensor stand for numbers. Stored ones are symmetric."""

    bits: int = 8
    is_dynamic: bool = False  # XNNPACK chooses a scale and a zero point for each row as it runs.
    scales: torch.Tensor | None = None  # Per channel, or per group in one. A dry run has none.
    group_size: int | None = None
    axes: int = 1  # A dynamic scale spans this many of the last axes.


@dataclass(frozen=True, eq=False)
class Declaration:
    """A tensor in the schema's terms, as an upstream visitor wrote it."""

    datatype: XNNDatatype
    parameters: XNNQuantParams | None = None
    data: bytes | None = None
    scales: bytes | None = None


@cache
def declared(grid: QParams) -> Declaration:
    """An 8-bit activation. Equal grids get the same object, by which nodes are shared."""
    return Declaration(XNNDatatype.xnn_datatype_qint8, PerTensorQuant(grid.scale, grid.zero_point))


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: torch.dtype
    producer: "Op | None" = None
    is_constant: bool = False
    data: torch.Tensor | None = None  # A dry run does not see the weights.
    readable: bool = False  # A dry run sees this constant's data too.
    shared: bool = False  # Others read this constant, so a changed copy would add to the file.
    normalized: bool = False  # A norm made it, so its elements are of the order of 1.
    widened_from: torch.dtype | None = None  # The file may hold this constant in 16 bits.
    external_file: str | None = None
    steps: torch.Tensor | None = None  # For a constant on an 8-bit grid, each element's scale.
    quantization: Quantization | None = None
    declaration: Declaration | None = None

    @property
    def grid(self) -> QParams | None:
        """For an activation that is statically quantized."""
        given = self.declaration
        if not given or given.datatype != XNNDatatype.xnn_datatype_qint8 or given.data:
            return None
        if not isinstance(given.parameters, PerTensorQuant):
            return None
        return QParams(given.parameters.scale, given.parameters.zero_point)

    @property
    def is_dynamically_quantized(self) -> bool:
        if self.declaration:
            return self.declaration.datatype == XNNDatatype.xnn_datatype_qdint8
        return self.quantization is not None and self.quantization.is_dynamic


@dataclass(eq=False)
class Op:
    kind: str  # The schema's class name, without "XNN".
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]
    turn: float
    debug_handle: int
    clamp: tuple[float, float] | None = None


@dataclass
class Graph:
    """Makes nodes, and hands back an earlier one when the same is asked for again."""

    debug_handle: int = 0
    _made: dict[Hashable, Tensor] = field(default_factory=dict)
    _turns: Iterator[int] = field(default_factory=itertools.count)

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        output: Tensor,
        clamp: tuple[float, float] | None = None,
        **attributes: Any,
    ) -> Tensor:
        key = self._key(kind, inputs, output, clamp, attributes)
        if key not in self._made:
            self._made[key] = output
            self.connect(kind, inputs, [output], attributes, clamp)
        return self._made[key]

    def has(self, kind: str, inputs: Sequence[Tensor], like: Tensor, **attributes: Any) -> bool:
        """Whether `add` has made this op, with a result of the type of `like`."""
        return self._key(kind, inputs, like, None, attributes) in self._made

    @staticmethod
    def _key(
        kind: str,
        inputs: Sequence[Tensor | None],
        output: Tensor,
        clamp: tuple[float, float] | None,
        attributes: dict[str, Any],
    ) -> tuple[object, ...]:
        return kind, *inputs, clamp, output.dtype, id(output.declaration), repr(attributes)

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

    def restart_before(self, ops: list[Op]) -> None:
        """Nodes made from now on run before these, and none of these is handed back."""
        self._made.clear()
        self._turns = itertools.count(int(ops[0].turn) - 2**30)

    def constant(self, data: torch.Tensor) -> Tensor:
        tensor = Tensor(tuple(data.shape), data.dtype, is_constant=True, data=data, readable=True)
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
