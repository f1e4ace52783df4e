"""How a region gets the values that it reads: as inputs, or by computing them again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import grows, has_fixed_size
from xnnconfigs.compat.names import assert_scalar
from xnnconfigs.core import marks
from xnnconfigs.core.routine import Slot
from xnnconfigs.core.sizes import size_of
from xnnconfigs.pipeline.outline.region import Region

aten = torch.ops.aten

_BOXES: dict[object, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float64),
}


@dataclass(eq=False)
class CrossingValue:
    """The result of a node. The body of an unrolled loop has one for each round."""

    node: Node
    operands: Mapping[Node, Any] = field(default_factory=dict)
    region: Region | None = None  # The one that computes it, unless each reader does.
    slot: Slot | None = None
    is_constant: bool = False
    is_given: bool = False  # It is an input of the method.
    readers: list["CrossingValue"] = field(default_factory=list)
    copies: dict[Region, Any] = field(default_factory=dict)

    @property
    def is_number(self) -> bool:
        return not fx.tensors(self.node)


class Values:
    def __init__(self) -> None:
        self._scratch = Graph()  # For the calls that unrolling adds.

    def of_placeholder(self, node: Node, slot: Slot | None) -> CrossingValue:
        is_constant = slot is None and not marks.SHARED_STATE.of(node)
        return CrossingValue(node, slot=slot, is_constant=is_constant, is_given=slot is not None)

    def of_call(self, node: Node, operands: Mapping[Node, Any], region: Region) -> CrossingValue:
        """Sizes, and what follows from weights alone, wait until a region reads them."""
        value = CrossingValue(node, operands)
        sources = [each for each in operands.values() if isinstance(each, CrossingValue)]
        for source in sources:
            source.readers.append(value)
        value.is_constant = _follows_from_weights(node, sources)
        if not value.is_constant and (not value.is_number or _must_run_in_place(node)):
            self._copy(value, region)
            value.region = None if value.is_number else region
        return value

    def of_new(
        self, like: Node, region: Region, op: Callable[..., Any], x: CrossingValue, *args: Any
    ) -> CrossingValue:
        """Adds `op(x, *args)`, whose result has the shape of `like`."""
        operand = self._stand_in(x)
        node = self._scratch.call_function(op, (operand, *args))
        node.meta["val"] = like.meta["val"]
        return self.of_call(node, {operand: x}, region)

    def of_stack(self, parts: list[CrossingValue], region: Region) -> CrossingValue:
        operands = {self._stand_in(part): part for part in parts}
        node = self._scratch.call_function(aten.stack.default, (list(operands),))
        node.meta["val"] = torch.stack([part.node.meta["val"] for part in parts])
        return self.of_call(node, operands, region)

    def fetch(self, value: Any, region: Region) -> Any:
        """Returns the region's node for a value."""
        if not isinstance(value, CrossingValue):
            return value
        if region not in value.copies:
            if value.is_number and (size := self._size_of_an_input(value, region)):
                value.copies[region] = size
            elif value.slot or value.region:
                value.copies[region] = self._received(value, region)
            elif value.node.op == "placeholder":
                value.copies[region] = region.lifted(value.node)
            else:
                self._copy(value, region)
            if value.is_number:
                self._copy_assertions(value, region)
        return value.copies[region]

    def slot_of(self, value: Any, region: Region, must_copy: bool = False) -> Slot:
        """Returns a slot with the value as a contiguous tensor. `region` makes one if need be."""
        is_tensor = isinstance(value, CrossingValue) and not value.is_number
        if is_tensor and not must_copy:
            if value.region and not value.slot:
                value.slot = value.region.output(value.copies[value.region])
            if value.slot and (not value.is_given or fx.tensors(value.node)[0].is_contiguous()):
                return value.slot
        node = self.fetch(value, region)
        if not is_tensor:
            dtype = _BOXES[type(node.meta["val"] if isinstance(node, Node) else node)]
            node = region.add(aten.scalar_tensor.default, node, dtype=dtype)
        return region.output(node)

    def _stand_in(self, value: CrossingValue) -> Node:
        node = self._scratch.placeholder("operand")
        node.meta["val"] = value.node.meta["val"]
        return node

    def _copy(self, value: CrossingValue, region: Region) -> None:
        operands = {node: self.fetch(each, region) for node, each in value.operands.items()}
        if region not in value.copies:  # The assertions on an operand may have asked for it.
            value.copies[region] = region.copy(value.node, operands.__getitem__)

    def _received(self, value: CrossingValue, region: Region) -> Node:
        if value.is_number and not value.is_given:
            assert value.slot
            box = region.input(value.slot, value.node, _BOXES[type(value.node.meta["val"])])
            return region.add(aten.item.default, box)
        return region.input(value.slot or self.slot_of(value, region), value.node)

    def _size_of_an_input(self, value: CrossingValue, region: Region) -> Node | None:
        """A size that a tensor brings must keep that tensor's symbol."""
        wanted = size_of(value.node.meta.get("val"))
        if not fx.is_dynamic(wanted) or value.is_given:
            return None
        for original, given in region.received:
            if fx.dtype(original) and wanted in fx.shape(original):
                return region.add(aten.sym_size.int, given, fx.shape(original).index(wanted))
        return None

    def _copy_assertions(self, number: CrossingValue, region: Region) -> None:
        """They give a number that is read from a tensor its range."""
        for reader in number.readers:
            is_on_numbers = reader.is_number and not reader.slot
            others = (x for x in reader.operands.values() if isinstance(x, CrossingValue))
            if is_on_numbers and all(region in each.copies for each in others):
                self.fetch(reader, region)


def _must_run_in_place(node: Node) -> bool:
    return node.is_impure() or node.target is assert_scalar


def _follows_from_weights(node: Node, sources: list[CrossingValue]) -> bool:
    """Not if it grows, as a broadcast does, since a loop would then compute it in each round."""
    if not sources or not all(source.is_constant for source in sources):
        return False
    is_cheap = fx.is_quantization(node) or fx.op(node) in fx.CASTS
    is_cheap = is_cheap or not grows(node, [source.node for source in sources])
    return fx.is_pure(node) and has_fixed_size(node) and is_cheap
