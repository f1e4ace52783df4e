"""The one plan: what each weight gets, and what happens at each node. Nothing changes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from xnnconfigs.core.qparams import QParams
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization.basis import UNCHANGED, Transform
from xnnconfigs.quantization.formats import Format
from xnnconfigs.quantization.model import Layer, Method, Weight
from xnnconfigs.quantization.rounding import Rounded

_BLOCK_ELEMENTS = 2**24


@dataclass(frozen=True, eq=False)
class Choice:
    """What one weight gets."""

    format: Format | None = None
    why_float: str = ""
    alternatives: tuple[Format, ...] = ()
    """The formats among which the planner may choose, the smallest first."""
    before: Transform = UNCHANGED
    """The basis of its inputs. An embedding's columns are in this one."""
    after: Transform = UNCHANGED
    """The basis of its outputs."""
    rounded: Rounded | None = None
    is_static: bool = False
    """The input and the result of one of its layers have fixed 8-bit ranges."""
    is_kept_in_float: bool = False
    """They would have had, but that would have cost too much accuracy."""

    @property
    def is_integer(self) -> bool:
        return self.format is not None and self.format.is_integer

    def matrix_of(self, weight: Weight, rows: slice = slice(None)) -> torch.Tensor:
        """Some rows of the weight in the new bases, as they are to be rounded."""
        if self.after.blocks is not None:
            whole = self.after.of_rows(plain(weight.matrix).float().t()).t()
            return self.before.of_weight(whole[rows]).contiguous()
        block = self.before.of_weight(plain(weight.matrix[rows]).float())
        factors = self.after.factors
        return (block if factors is None else block * factors[rows, None]).contiguous()

    def blocks_of(self, weight: Weight) -> list[slice]:
        """Runs of rows, so that a large weight is never whole in float32."""
        rows, columns = weight.matrix.shape
        step = rows if self.after.blocks is not None else max(_BLOCK_ELEMENTS // columns, 1)
        return [slice(start, start + step) for start in range(0, rows, step)]


@dataclass(frozen=True)
class Rotate:
    """A tensor enters a rotated stream, or with `is_undone`, leaves it."""

    transform: Transform
    is_undone: bool = False


Conversion: TypeAlias = QParams | Rotate


@dataclass(frozen=True)
class NodePlan:
    """What happens at one node."""

    layer: Layer | None = None
    is_static: bool = False
    gets_new_basis: bool = False
    """The layer's input comes in the basis that its weight reads."""
    gets_divided: bool = False
    """Or it comes divided by the divisors, and has yet to be rotated."""
    gives_new_basis: bool = False
    """Its readers take its result in the basis that its weight writes."""
    operands: Mapping[int, Conversion] = field(default_factory=dict)
    """By their indices in `operands_of`."""
    result: QParams | None = None
    factors: torch.Tensor | None = None
    """Its constants are multiplied by these, which scales its result by channel."""
    drops_gain: bool = False
    """The weights that read it have taken its gain in."""
    is_half: bool = False


@dataclass(frozen=True)
class Plan:
    choices: Mapping[Weight, Choice] = field(default_factory=dict)
    nodes: Mapping[Method, Mapping[str, NodePlan]] = field(default_factory=dict)
    """By the nodes' names."""
    used: Mapping[str, int] = field(default_factory=dict)
    """How often each technique was."""
    estimated_bytes: int = 0
    upgraded_bytes: int = 0
    """What the budget has spent on formats that are larger than the smallest."""

    @property
    def methods(self) -> list[Method]:
        return list(self.nodes)

    def layers_of(self, method: Method) -> list[Layer]:
        return [each for w in self.choices for each in w.layers if each.method is method]
