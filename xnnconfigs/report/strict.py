"""Fails a lowering in which named ops or modules fall outside the delegate."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.errors import InputError, StrictError, unknown
from xnnconfigs.report.model import Leftover
from xnnconfigs.report.text import printable

_SHOWN = 5


def names_of(node: Node) -> set[str]:
    """The op, the torch function that it came from, and each enclosing module's path and class."""
    name = fx.op_name(node)
    names = {name, name.rpartition(".")[0], fx.base_name(node)}
    if function := node.meta.get("torch_fn"):
        called = function[1].rpartition(".")[2]
        names |= {called, f"aten.{called}", f"aten.{called}.default"}
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        parts = str(path).split(".")
        names |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
        names.add(getattr(kind, "__name__", str(kind)).rpartition(".")[2])
    return names - {""}


def check_names(patterns: Iterable[str], seen: set[str]) -> None:
    """A misspelled name would pass for ever."""
    for pattern in patterns:
        is_op = hasattr(torch.ops.aten, pattern.removeprefix("aten.").split(".")[0])
        if not is_op and not any(fnmatchcase(name, pattern) for name in seen):
            raise InputError(unknown("op or module", pattern, seen))


def enforce(patterns: list[str] | bool, outside: list[tuple[Node, Leftover]]) -> None:
    def is_named(node: Node) -> bool:
        if isinstance(patterns, bool):
            floats = any(t.is_floating_point() for t in fx.tensors(node))
            return patterns and floats and not fx.moves_data(node)
        return any(fnmatchcase(name, p) for p in patterns for name in names_of(node))

    if failed := [leftover for node, leftover in outside if is_named(node)]:
        lines = [f"{n.op} in {n.module or 'the root module'}: {n.reason}" for n in failed[:_SHOWN]]
        raise StrictError(
            f"strict: {len(failed)} node(s) stay outside the delegate. "
            + printable("; ".join(lines))
        )
