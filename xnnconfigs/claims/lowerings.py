"""Runs a lowering on a node, and checks what it returns."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.builder import Builder, Value
from xnnconfigs.claims.operands import Operands
from xnnconfigs.compat.names import schema_of
from xnnconfigs.core.config import Config
from xnnconfigs.core.dtypes import FLOATS, HALVES, MAX_RANK, dtype_refusal, rank_refusal
from xnnconfigs.core.errors import blamed_on
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import is_dynamic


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
            if results == [node]:
                return {node: _checked(builder, node, returned)}
            return {r: _checked(builder, r, returned[r.args[1]]) for r in results}
        except Refusal as raised:
            return raised


def _call(config: Config, builder: Builder, named: dict[str, Any]) -> Any:
    def widened(value: Value) -> Value:
        is_kept = value.dtype == torch.float16 and config.keeps_half
        return (
            builder.cast(value, torch.float32) if value.dtype in HALVES and not is_kept else value
        )

    named = {name: _map_values(widened, argument) for name, argument in named.items()}
    formals = schema_of(builder.op).arguments
    positional = [named.pop(formal.name) for formal in formals if not formal.kwarg_only]
    return config.body(builder, *positional, **named)


def _map_values(change: Callable[[Value], Value], argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [_map_values(change, entry) for entry in argument]
    return change(argument) if isinstance(argument, Value) else argument


def _checked(builder: Builder, result: Node, value: object) -> Value:
    if value is None and fx.op(result) is operator.getitem:
        raise Refusal(f"its result number {result.args[1]} is used, and XNNPACK has no such output")
    if not isinstance(value, Value):
        raise TypeError(f"it returned {value!r} where a Value belongs")
    wanted = fx.shape(result)
    if value.ndim != len(wanted) or not all(
        map(fx.ranges(result).could_equal, value.shape, wanted)
    ):
        raise ValueError(f"it returned shape {list(value.shape)}, not {list(wanted)}")
    if fx.dtype(result) != torch.bfloat16:  # That is rounded only as it leaves the delegate.
        value = builder.cast(value, result.meta["val"].dtype)
    if any(map(is_dynamic, value.shape)):
        value.relabel(wanted)
    return value
