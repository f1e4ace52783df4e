"""Checks that the ops which a config names exist."""

from typing import Any

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS

from xnnconfigs._private import HigherOrderOperator, OpOverload, OpOverloadPacket, aten_op
from xnnconfigs.config import Config
from xnnconfigs.errors import unknown


def resolved(config: Config) -> tuple[Any, ...]:
    if config.kind == "upstream":
        return () if config.body in ALL_PARTITIONER_CONFIGS else (_upstream_op(config),)
    if config.kind == "lowering" and not config.ops:
        raise ValueError("a lowering must name at least one op")
    return tuple(overload for op in config.ops for overload in _overloads(op))


def _overloads(op: Any) -> list[Any]:
    op = _named(op) if isinstance(op, str) else aten_op(op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads() if "out" not in name]
    if not isinstance(op, OpOverload | HigherOrderOperator):
        raise TypeError(f"{op!r} is not an op such as torch.ops.aten.add.Tensor")
    return [op]


def _named(name: str) -> Any:
    found: Any = torch.ops
    for part in name.replace("::", ".").split("."):
        if not hasattr(found, part):
            raise ValueError(f"there is no op {name}. {unknown('name', part, dir(found))}")
        found = getattr(found, part)
    return found


def _upstream_op(config: Config) -> Any:
    wanted = config.body.target_name
    if config.visitor:
        target = getattr(config.visitor, "target", "")
    else:  # Upstream's decorator registers a visitor and returns None.
        registered = [t for t in get_node_visitors(None, {}, None) if t.endswith(f".{wanted}")]
        if not registered:
            raise ValueError(f"no NodeVisitor is given or registered for {wanted!r}")
        target = registered[0]
    op = _named(target)
    if target.partition(".")[2] != wanted:
        raise ValueError(f"it targets {wanted!r}, but its visitor targets {target!r}")
    return op
