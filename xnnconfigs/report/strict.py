"""Fails a lowering in which named ops or modules fall outside the delegate."""

from fnmatch import fnmatchcase

import torch
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.core.errors import InputError, StrictError, printable, unknown
from xnnconfigs.report.model import Leftover

_SHOWN = 5


def names_of(node: Node) -> set[str]:
    """The op, the torch function that it came from, and each enclosing module's path and class."""
    name = fx.op_name(node)
    names = {name, name.rpartition(".")[0], fx.base_name(node)}
    if function := node.meta.get("torch_fn"):
        called = function[1].rpartition(".")[2]
        names |= {called, f"aten.{called}", f"aten.{called}.default"}
    return (names | fx.module_names(node)) - {""}


class Strictness:
    """The argument `strict=`: patterns, or True for all floating-point arithmetic."""

    def __init__(self, strict: list[str] | bool) -> None:
        self._all_arithmetic = strict is True
        self._patterns = [] if isinstance(strict, bool) else strict
        self._seen: set[str] = set()

    def learn_names(self, graph: Graph) -> None:
        if self._patterns:
            self._seen.update(name for node in graph.nodes for name in names_of(node))

    def enforce(self, outside: list[Node], leftovers: list[Leftover]) -> None:
        """`leftovers` holds the record of each node in `outside`."""
        for pattern in self._patterns:  # A misspelled name would pass for ever.
            is_op = hasattr(torch.ops.aten, pattern.removeprefix("aten.").split(".")[0])
            if not is_op and not any(fnmatchcase(name, pattern) for name in self._seen):
                raise InputError(unknown("op or module", pattern, self._seen))
        pairs = zip(outside, leftovers, strict=True)
        failed = [leftover for node, leftover in pairs if self._is_named(node)]
        if failed:
            lines = [f"{n.op} in {n.module or 'the root module'}: {n.reason}" for n in failed]
            shown = printable("; ".join(lines[:_SHOWN]))
            raise StrictError(f"strict: {len(failed)} node(s) stay outside the delegate. {shown}")

    def _is_named(self, node: Node) -> bool:
        if self._all_arithmetic:
            return any(t.is_floating_point() for t in fx.tensors(node)) and not fx.moves_data(node)
        return any(fnmatchcase(name, p) for p in self._patterns for name in names_of(node))
