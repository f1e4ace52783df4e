"""Checks that the ops which a config names exist."""

import torch
from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.names import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    aten_op,
    schema_of,
)
from xnnconfigs.core.config import Config, Lowering, Upstream
from xnnconfigs.core.errors import unknown


def target_name(node: Node) -> str:
    """The key under which upstream files its configs."""
    return ".".join(getattr(fx.op(node), "__name__", "").split(".")[-2:])


def resolved(config: Config) -> tuple[object, ...]:
    """The overloads that a config is for. Stock's configs go by their target's name."""
    if isinstance(config, Upstream):
        return () if config.body in ALL_PARTITIONER_CONFIGS else (_upstream_op(config),)
    if isinstance(config, Lowering) and not config.ops:
        raise ValueError("a lowering must name at least one op")
    return tuple(overload for op in config.ops for overload in _overloads(op))


def _overloads(op: object) -> list[object]:
    op = _named(op) if isinstance(op, str) else aten_op(op)
    if isinstance(op, OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
        return [o for o in overloads if not any(a.is_out for a in schema_of(o).arguments)]
    if not isinstance(op, OpOverload | HigherOrderOperator):
        raise TypeError(f"{op!r} is not an op such as torch.ops.aten.add.Tensor")
    return [op]


def _named(name: str) -> object:
    found: object = torch.ops
    for part in name.replace("::", ".").split("."):
        if not hasattr(found, part):
            raise ValueError(f"there is no op {name}. {unknown('name', part, dir(found))}")
        found = getattr(found, part)
    return found


def _upstream_op(config: Config) -> object:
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
