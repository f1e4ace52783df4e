"""RoPE of the queries and of the keys becomes one."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.axes import reshaped_from
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.analysis.graph import behind
from xnnconfigs.configs.fusions.rope import by_table
from xnnconfigs.configs.samples import rotary
from xnnconfigs.core.sizes import dynamic_count

aten = torch.ops.aten
_INSIDE = (aten.slice.Tensor, aten.reshape.default, aten.mul.Tensor)


@dataclass(frozen=True)
class _RopeCall:
    """What `rope` made of the heads in `whole[..., start:end]`."""

    result: Node
    whole: Node
    start: int
    end: int
    table: Node


@rewrite(aten.mean.dim, phase="clean-up")
def merged_rope(graph: GraphEditor, node: Node) -> Node | None:
    """Applies RoPE once to queries and keys that lie side by side, as after `merged_linears`.

    rope(qkv[..., :a]), rope(qkv[..., a:b])  ->  the heads of rope(qkv[..., :b])
    """
    own = _rotation_of(node)
    if not own or not node.users:
        return None
    readers = behind(own.whole, lambda n: n.users if n is own.whole or fx.op(n) in _INSIDE else ())
    later = (_rotation_of(n) for n in readers if n > node and n.users)
    others = [rotation for rotation in later if rotation and rotation.whole is own.whole]
    for other in (rotation for rotation in others if rotation.table is own.table):
        first, second = sorted((own, other), key=lambda rotation: rotation.start)
        if first.end == second.start:
            *rows, heads, _ = fx.shape(first.result)
            count = heads + fx.shape(second.result)[-2]
            x = graph.call(aten.slice.Tensor, own.whole, -1, first.start, second.end)
            both = by_table(graph, x, [*rows, count], own.table)
            graph.replace(first.result, graph.call(aten.slice.Tensor, both, -2, 0, heads))
            graph.replace(second.result, graph.call(aten.slice.Tensor, both, -2, heads, count))
            return node
    if not others:
        return None
    if any(other.table is own.table for other in others):
        raise Refusal("not merged with the other RoPE: other channels lie between the two")
    raise Refusal("not merged with the other RoPE: it rotates by other angles")


def _rotation_of(node: Node) -> _RopeCall | None:
    mean = match.call(node, aten.mean.dim)
    if not mean or mean["dim"] != [-3, -2] or mean["dtype"] or len(fx.shape(node)) < 2:
        return None
    *rows, heads, head_dim = fx.shape(node)
    if fx.shape(mean["self"]) != (*rows, heads, 2, 1, head_dim) or dynamic_count(rows) > 1:
        return None
    for x, table in match.product(reshaped_from(mean["self"], (*rows, heads, 2, 2, head_dim // 2))):
        if not is_float(x) or fx.shape(x) != (*rows, heads, 2, 1, head_dim // 2):
            continue
        part = match.call(reshaped_from(x, (*rows, heads * head_dim)), aten.slice.Tensor)
        is_shared = is_float(table) and fx.shape(table)[-4:] == (1, 2, 2, head_dim // 2)
        if part and is_shared and part["dim"] in (-1, len(rows)) and part["step"] == 1:
            is_fixed = all(isinstance(part[name], int) for name in ("start", "end"))
            if is_fixed and part["start"] >= 0 and part["end"] - part["start"] == heads * head_dim:
                return _RopeCall(node, part["self"], part["start"], part["end"], table)
    return None


# Cases.


@merged_rope.cases
def _merged_rope() -> Iterator[Case]:
    def both(qkv: torch.Tensor, angles: torch.Tensor) -> list[torch.Tensor]:
        q, k, _ = (x.unflatten(-1, (-1, 8)) for x in qkv.split([32, 16, 16], -1))
        return [rotary(x, angles) for x in (q, k)]

    yield Case(both, (randn(1, 5, 64), randn(5, 8)), nodes={"GlobalAvgPooling2d": 1}, traps=False)
