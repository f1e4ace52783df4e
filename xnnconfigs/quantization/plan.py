"""The one plan of what each layer gets."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import torch
from torch.fx import Node

from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.graph import Facts
from xnnconfigs.core.grid import Grid
from xnnconfigs.quantization.rounding import Rounded
from xnnconfigs.quantization.samples import Calls, Split

PLANNED = "xnnconfigs.layer"
"""The key of a node's Layer in its `meta`, from planning until the `quantize` rewrite has run."""
ROUNDED = "xnnconfigs.rounding"
"""The same for its Rounding."""


class Kind(Enum):
    LINEAR = auto()
    EMBEDDING = auto()
    CONVOLUTION = auto()


@dataclass
class Rounding:
    """What static int8 rounds at one call."""

    result: Grid | None = None
    operands: dict[int, Grid] = field(default_factory=dict)  # By their places among its inputs.


@dataclass(eq=False)
class Method:
    """One program, as it was just before and just after it was quantized."""

    name: str | None
    float_model: Snapshot
    samples: Split
    example: Calls  # The program's own, if it has one.
    quantized_model: Snapshot | None = None
    roundings: dict[Node, Rounding] = field(default_factory=dict)

    @property
    def calls(self) -> Calls:
        """Those for calibration."""
        return list(self.samples.calibration.values())


@dataclass(frozen=True, eq=False)
class Remedy:
    """How the outlier channels of one input are kept from the rounding of the others.

    x @ w.T  ->  (x / smoothing) @ (w * smoothing).T over the ordinary channels
                 + x[:, float_channels] @ w[:, float_channels].T in float
    """

    smoothing: torch.Tensor
    float_channels: torch.Tensor

    @cached_property
    def weight_factors(self) -> torch.Tensor:
        return self.smoothing.index_fill(0, self.float_channels, 0)

    @cached_property
    def input_factors(self) -> torch.Tensor:
        return self.smoothing.reciprocal().index_fill(0, self.float_channels, 0)


@dataclass(eq=False)
class Weight:
    """One matrix, however many layers and methods read it."""

    matrix: torch.Tensor  # [outputs, inputs]
    layers: list["Layer"] = field(default_factory=list)
    format: str | None = None
    is_named: bool = False  # The user chose its format by name, so `max_size` leaves it.
    why_float: str = ""
    remedy: Remedy | None = None
    rounded: Rounded | None = None

    @property
    def name(self) -> str:
        return self.layers[-1].module

    @property
    def bits(self) -> int | None:
        return {"int4": 4, "int8": 8}.get(self.format or "")

    def has(self, kind: Kind) -> bool:
        return any(layer.kind is kind for layer in self.layers)


@dataclass(eq=False)
class Layer:
    """One call that reads a weight."""

    kind: Kind
    node: Node
    x: Node  # Its input, or an embedding's indices.
    source: Node  # The constant that holds its weight.
    module: str
    method: Method
    graph: Facts
    weight: Weight
    smoothing_target: Node | None = None
    """The node before it that takes the input's smoothing in for free."""
    output_factors: torch.Tensor | None = None
    """The smoothing of a later layer's input, which this one's scales take in."""
    is_static: bool = False
    """Its input and its result have fixed 8-bit ranges."""
    is_widened: bool = False
    """They would have had, but that would have cost too much accuracy."""


@dataclass
class Plan:
    methods: list[Method] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    treats_outliers: bool = False
    estimated_bytes: int = 0
    upgraded_bytes: int = 0
    """What `max_size` has spent on 8 bits."""
    reserved_bytes: int = 0
    """What `max_size` sets aside beyond its estimate, after a file has come out too large."""

    def constants_of(self, method: Method) -> set[str]:
        """The names of the nodes that hold its layers' weights."""
        layers = (layer for weight in self.weights for layer in weight.layers)
        return {layer.source.name for layer in layers if layer.method is method}
