"""Ops whose result jumps: random draws, and indices that are picked by comparing values."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.core import marks

aten = torch.ops.aten
_FIRST_OF_EQUALS = (aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)
_INDICES = (aten.argmax.default, aten.argmin.default, aten.argsort.default, aten.argsort.stable)
_VALUES_AND_INDICES = (
    *(aten.max.dim, aten.min.dim, aten.topk.default, aten.sort.default, aten.sort.stable),
    *(aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default, aten.mode.default),
)


@dataclass(frozen=True)
class Pick:
    """Indices into `source`."""

    op: Node
    source: Node
    dim: int | None  # None counts through all elements.

    @property
    def orders_equals(self) -> bool:
        """Whether PyTorch says which of two equal values comes first."""
        return fx.op(self.op) in _FIRST_OF_EQUALS or bool(fx.arguments(self.op).get("stable"))

    def rows_of(
        self, source: torch.Tensor, indices: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns both as matrices, with the axis that is picked along as the last one."""
        if self.dim is None or not source.dim():
            return source.reshape(1, -1), indices.long().reshape(1, -1)
        dim = self.dim % source.dim()
        shape = [-1 if axis == dim else size for axis, size in enumerate(source.shape)]
        turned = indices.long().reshape(shape).movedim(dim, -1)
        rows = source.movedim(dim, -1).reshape(-1, source.shape[dim])
        return rows, turned.reshape(len(rows), -1)

    def values_at(self, source: torch.Tensor, indices: torch.Tensor) -> torch.Tensor | None:
        """Returns the values that the indices pick, or None if one is out of range."""
        rows, places = self.rows_of(source, indices)
        return (
            rows.gather(1, places) if places.min() >= 0 and places.max() < rows.shape[1] else None
        )


def pick_of(node: Node) -> Pick | None:
    """For the indices of argmax, topk, sort, median, multinomial and their kin."""
    while fx.op(node) in (*fx.KEEPS_ELEMENTS, *fx.CASTS):
        node = node.all_input_nodes[0]
    if fx.op(node) is operator.getitem and node.args[1] == 1:
        node = node.all_input_nodes[0]
        if fx.op(node) not in _VALUES_AND_INDICES:
            return None
    elif fx.op(node) not in (*_INDICES, aten.multinomial.default):
        return None
    named = fx.arguments(node)
    return Pick(node, named["self"], named.get("dim", -1))


def is_ranking(node: Node) -> bool:
    """Whether it gives indices by comparing values, as topk, sort and argmax do."""
    return fx.op(node) in (*_INDICES, *_VALUES_AND_INDICES) and selects(node)


def selects(node: Node) -> bool:
    """Whether it orders, picks or drops elements by their values."""
    op = fx.op(node)
    if op in (aten.max.dim, aten.min.dim):  # Their values alone do not jump.
        return any(user.users and user.args[1] == 1 for user in node.users)
    is_nms = str(op) == "torchvision.nms.default"  # torchvision may not be installed.
    return op in (*_INDICES, *_VALUES_AND_INDICES, aten.multinomial.default) or is_nms


def is_draw(node: Node) -> bool:
    """Whether it draws random numbers. Dropout and attention carry the tag even if they do not."""
    if node.op == "get_attr" and node.graph.owning_module:
        body = getattr(node.graph.owning_module, str(node.target), None)
        return isinstance(body, GraphModule) and any(map(is_draw, body.graph.nodes))
    if torch.Tag.nondeterministic_seeded not in getattr(fx.op(node), "tags", ()):
        return False
    if marks.FIXED_DRAW.of(node):
        return False
    named = fx.arguments(node)
    is_off = any(named.get(name) is False for name in ("train", "training"))
    return not is_off and all(named.get(name) != 0 for name in ("p", "dropout", "dropout_p"))
