"""Opaque twins of ATen ops, which keep a node whole through every decomposition."""

from functools import cache
from typing import Any

import torch

from xnnconfigs import fx
from xnnconfigs._private import OpOverload, decomposition_table, schema_of

_LIBRARY = torch.library.Library("xnnconfigs", "FRAGMENT")
# These decompose into one op with the same lowering, and other partitioners look for that one.
_RENAMED = frozenset("_to_copy clone full_like zeros_like ones_like".split())


@cache
def _decomposed() -> Any:
    return decomposition_table()


@cache
def needs_twin(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op.__name__.split(".")[0] in _RENAMED:
        return False
    aliases = any(result.alias_info for result in schema_of(op).returns)
    return not aliases and op.namespace != "xnnconfigs" and op in _decomposed()


@cache
def twin_of(op: Any) -> Any:
    name = str(op).replace(".", "_")
    schema = str(schema_of(op))
    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    twin = getattr(torch.ops.xnnconfigs, name).default
    fx.ORIGINAL_OF_TWIN[twin] = op
    return twin
