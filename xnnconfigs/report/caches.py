"""Says how each cache is written and read, from the partitioned graph itself."""

from collections.abc import Collection, Mapping

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core import marks
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.report.model import Cache, Reading

aten = torch.ops.aten
_WRITES = (
    *(aten.index_put.default, aten.index_copy.default, aten.scatter.src),
    *(aten.slice_scatter.default, aten.select_scatter.default),
)
_PICKS = (aten.slice_copy.Tensor, aten.index_select.default)


def records(
    state: Mapping[Node, str], finals: Mapping[Node, Node], in_place: Collection[Node] | None
) -> list[Cache]:
    """One for each state that is written by position. `in_place` is None outside `lower`."""
    found = []
    for node, name in state.items():
        write = finals[node]
        while fx.op(write) in fx.KEEPS_ELEMENTS:
            write = write.all_input_nodes[0]
        if fx.op(write) not in _WRITES or len(fx.shape(node)) < 2:
            continue
        if write in (in_place or ()) and marks.SHARED_STATE.of(node) and len(write.users) == 1:
            continue  # Another region reads it.
        is_in_place = write in (in_place or ())
        read, why_read = _reading(node, write)
        tensor = f"{dtype_name(node.meta['val'].dtype)}{list(fx.shape(node))}"
        why_written = "" if is_in_place else _why_copied(write, in_place is not None)
        found.append(Cache(name, tensor, is_in_place, why_written, read, why_read))
    return found


def _why_copied(write: Node, is_lower: bool) -> str:
    if not is_lower:
        return "by a plain to_executorch; xnnconfigs.lower and recipe write in place"
    if not marks.IN_PLACE.of(write):
        return "the in-place kernel takes only one list of positions along one axis"
    return "its old contents are read after the write, or it is written in another way too"


def _reading(state: Node, write: Node) -> tuple[Reading, str]:
    readers = [user for user in write.users if user.op != "output"]
    for reader in readers:
        if fx.op(reader) in fx.KEEPS_ELEMENTS:
            readers += [user for user in reader.users if user.op != "output"]
    readers = [reader for reader in readers if fx.op(reader) not in fx.KEEPS_ELEMENTS]
    whole = [n for n in readers if fx.op(n) not in _PICKS or not _has_run_time_size(n)]
    if whole or not readers:
        users = ", ".join(sorted({fx.base_name(node) for node in whole})) or "nothing"
        unknown = f"it is read by {users}, in no form of attention that kv_cache knows"
        return "whole capacity", marks.READ_WHOLE.of(state) or unknown
    if all(fx.op(reader) is aten.index_select.default for reader in readers):
        return "window", "its mask hides the positions before the window"
    return "filled length", "the rest is hidden, or cut off"


def _has_run_time_size(pick: Node) -> bool:
    return any(map(fx.is_dynamic, fx.shape(pick)))
