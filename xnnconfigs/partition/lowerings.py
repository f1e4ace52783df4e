"""Runs a lowering on a node, and checks what it returns."""

from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs._private import schema_of, tree_map_only
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.core import FLOATS, MAX_RANK, dtype_refusal, rank_refusal
from xnnconfigs.config import Config
from xnnconfigs.errors import blamed_on
from xnnconfigs.partition.operands import Operands
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.sizes import is_dynamic


def result_nodes(node: Node) -> list[Node]:
    """The node itself, or the getitem nodes that take its results apart."""
    return list(node.users) if isinstance(node.meta.get("val"), list | tuple) else [node]


def shape_refusal(nodes: list[Node]) -> Refusal | None:
    for tensor in (t for node in nodes for t in fx.tensors(node)):
        if tensor.dim() > MAX_RANK:
            return rank_refusal(tensor.dim())
        if any(isinstance(size, int) and size == 0 for size in tensor.shape):
            return Refusal(f"a tensor of shape {list(tensor.shape)} has no elements", Cause.EMPTY)
    return None


def apply(
    config: Config, builder: Builder, node: Node, operands: Operands
) -> dict[Node, Value] | Refusal:
    """The value of each of the node's results."""
    results = result_nodes(node)
    for tensor in (t for result in results for t in fx.tensors(result)):
        if tensor.dtype not in FLOATS:
            return dtype_refusal(tensor.dtype)
    if refusal := shape_refusal([*node.all_input_nodes, *results]):
        return refusal
    builder.op = fx.op(node)
    named = operands.of(builder, node)
    with blamed_on(str(config), f"on {fx.op_name(node)} (node {node.name})"):
        try:
            returned = _call(config, builder, named)
            if isinstance(returned, Refusal):
                return returned
            return {
                r: _checked(builder, r, returned if r is node else returned[r.args[1]])
                for r in results
            }
        except Refusal as raised:
            return raised


def _call(config: Config, builder: Builder, named: dict[str, Any]) -> Any:
    def widened(value: Value) -> Value:
        half = value.dtype == torch.float16 and not config.keeps_half
        return builder.cast(value, torch.float32) if half else value

    named = {name: _map_values(widened, argument) for name, argument in named.items()}
    formals = schema_of(builder.op).arguments
    positional = [named.pop(formal.name) for formal in formals if not formal.kwarg_only]
    return config.body(builder, *positional, **named)


def _map_values(change: Any, argument: Any) -> Any:
    many = isinstance(argument, list | tuple)
    return tree_map_only(Value, change, list(argument) if many else argument)


def _checked(builder: Builder, result: Node, value: Any) -> Value:
    if value is None and fx.base_name(result) == "getitem":
        raise Refusal(f"its result number {result.args[1]} is used, and XNNPACK has no such output")
    if not isinstance(value, Value):
        raise TypeError(f"it returned {value!r} where a Value belongs")
    wanted = fx.shape(result)
    if value.ndim != len(wanted) or not all(map(builder._ranges.could_equal, value.shape, wanted)):
        raise ValueError(f"it returned shape {list(value.shape)}, not {list(wanted)}")
    value = builder.cast(value, result.meta["val"].dtype)
    if any(map(is_dynamic, value.shape)):
        relabel(value, wanted)
    return value


def relabel(value: Value, shape: tuple[Any, ...]) -> None:
    """Spells a value's sizes as the graph does, so that later nodes recognize them."""
    value._tensor.shape = tuple(shape[dim] for dim in value._order)
