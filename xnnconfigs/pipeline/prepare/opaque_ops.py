"""Opaque copies of ATen ops, which keep a node whole through every decomposition."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from xnnconfigs import fx
from xnnconfigs.compat.names import OpOverload, decomposition_table, schema_of

aten = torch.ops.aten
_LIBRARY = torch.library.Library("xnnconfigs", "FRAGMENT")
# These decompose into one op with the same lowering, and other partitioners look for that one.
_RENAMED = (
    *(aten._to_copy.default, aten.clone.default),
    *(aten.full_like.default, aten.zeros_like.default, aten.ones_like.default),
)


@cache
def default_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """What ExecuTorch decomposes on the way to the edge dialect."""
    return dict(decomposition_table().items())


@cache
def needs_opaque_form(op: object) -> bool:
    if not isinstance(op, OpOverload) or op in _RENAMED:
        return False
    aliases = any(result.alias_info for result in schema_of(op).returns)
    if aliases or op.namespace == "xnnconfigs":
        return False
    # The edge dialect's verifier rejects what is neither decomposed nor a core op.
    is_foreign = op.namespace == "aten" and not {torch.Tag.core, torch.Tag.view_copy} & set(op.tags)
    return is_foreign or op in default_decompositions()


@cache
def opaque_form(op: OpOverload) -> OpOverload:
    name = str(op).replace(".", "_")
    schema = str(schema_of(op))
    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    twin = getattr(torch.ops.xnnconfigs, name).default
    fx.ORIGINAL_OF_OPAQUE[twin] = op
    return twin
