"""What the quantizer knows of a model: its methods, their layers, and the weights of those."""

from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch.fx import Node

from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.core.split import Split
from xnnconfigs.quantization.calibration.samples import Calls, Sample


class Kind(Enum):
    LINEAR = auto()
    EMBEDDING = auto()
    CONVOLUTION = auto()


@dataclass(frozen=True, eq=False)
class Method:
    """One program, as it was just before it was quantized. Its layers are nodes of `model`."""

    name: str | None
    model: Snapshot
    samples: Split[Sample]
    example: Calls  # The program's own, if it has one.
    notes: list[str] = field(default_factory=list)  # For the report.

    @property
    def calls(self) -> Calls:
        """Those for calibration."""
        return [sample.inputs for sample in self.samples.calibration]

    @property
    def facts(self) -> Facts:
        return self.model.facts


@dataclass(frozen=True, eq=False)
class Weight:
    """One matrix, however many layers and methods read it."""

    matrix: torch.Tensor  # [outputs, inputs]
    layers: list["Layer"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.layers[-1].module

    def has(self, kind: Kind) -> bool:
        return any(layer.kind is kind for layer in self.layers)

    @property
    def is_tied(self) -> bool:
        return self.has(Kind.EMBEDDING) and self.has(Kind.LINEAR)


@dataclass(frozen=True, eq=False)
class Layer:
    """One call that reads a weight."""

    kind: Kind
    node: Node
    x: Node  # Its input, or an embedding's indices.
    source: Node  # The constant that holds its weight.
    module: str
    method: Method
    weight: Weight

    @property
    def reads_only_as_input(self) -> bool:
        """Whether `x` is not its bias too."""
        return sum(operand is self.x for operand in self.node.args) == 1
