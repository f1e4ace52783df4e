"""Decomposes the ops that no config takes and that the runtime has no kernel for.

ExecuTorch would write such an op into the file, which then fails to load.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.compat.kernels import has_kernel
from xnnconfigs.compat.names import FakeTensorMode, OpOverload, all_decompositions
from xnnconfigs.core import marks
from xnnconfigs.core.composite import DEFINITIONS
from xnnconfigs.pipeline.prepare.opaque_ops import default_decompositions, opaque_form
from xnnconfigs.pipeline.prepare.workspace import Workspace

Table = dict[OpOverload, Callable[..., Any]]
_MOST_ROUNDS = 5
_USUAL_SIZE = 3
# These have no kernel, and decompose into a check of errors on which ExecuTorch's passes fail.
_CHECKED = (
    *("linalg_inv.", "inverse.", "linalg_solve.", "linalg_cholesky.", "linalg_lu_factor."),
    *("linalg_tensorinv.", "linalg_tensorsolve.", "linalg_ldl_factor."),
)
_known: dict[str, Table] = {}


def for_missing_kernels(space: Workspace) -> Table:
    """A table for `run_decompositions`, or an empty one if the program needs none.

    Where such an op is taken by a config, the node becomes its twin, and so stays whole.
    """
    extra: Table = {}
    taken = []
    for node in filter(_is_suspect, space.graph.nodes):
        if space.support.accepts(node):
            taken.append(node)
        elif fx.op(node).__name__.startswith(_CHECKED) and not marks.RESERVED.of(node):
            node.target = opaque_form(fx.op(node))  # So that the report can name it.
        else:
            extra |= _further_decompositions(node)
    if not extra:
        return {}
    kept = set(space.selection.kept_whole())
    for node in taken:
        if fx.op(node) in extra and space.support.lowering_for(node):
            node.target = opaque_form(fx.op(node))
    table = default_decompositions() | extra
    return {op: decomposition for op, decomposition in table.items() if op not in kept}


def _is_suspect(node: Node) -> bool:
    op = fx.op(node)
    if not isinstance(op, OpOverload) or not fx.tensors(node):
        return False
    if fx.is_opaque(node) or fx.is_quantization(node) or fx.moves_data(node):
        return False
    return op in default_decompositions() or not has_kernel(op)


def _further_decompositions(node: Node) -> Table:
    """What it takes, beyond ExecuTorch's own table, to reach ops with kernels. Empty if nothing."""
    outline = map_arg(node.args, lambda n: [(t.dtype, t.dim()) for t in fx.tensors(n)])
    form = repr((fx.op(node), outline, list(node.kwargs)))
    if form not in _known:
        _known[form] = _search(node)
    return _known[form]


def _search(node: Node) -> Table:
    extra: Table = {}
    for _ in range(_MOST_ROUNDS):
        missing = _missing_in(node, extra)
        if missing is None:
            break
        if not missing:
            return extra
        found = {op: DEFINITIONS.get(op) or all_decompositions.get(op) for op in missing}
        if None in found.values() or missing <= extra.keys():
            break
        extra |= {op: decomposition for op, decomposition in found.items() if decomposition}
    return {}


def _missing_in(node: Node, extra: Table) -> set[OpOverload] | None:
    """Traces the call at fixed sizes, where it can add no guard. None if that fails."""
    sources = [n for n in node.all_input_nodes if fx.dtype(n)]

    def call(*tensors: torch.Tensor) -> object:
        given = dict(zip(sources, tensors, strict=True))
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda n: given[n] if n in given else _example(n.meta["val"])
        )
        return fx.op(node)(*args, **kwargs)

    with _mode():
        fakes = [
            torch.empty([_example(size) for size in n.meta["val"].shape], dtype=fx.dtype(n))
            for n in sources
        ]
        try:
            traced = make_fx(call, default_decompositions() | extra)(*fakes)
        except Exception:  # The real trace says what is wrong, if anything is.
            return None
    calls = (n for n in traced.graph.nodes if isinstance(n.target, OpOverload) and fx.tensors(n))
    return {n.target for n in calls if not has_kernel(n.target)}


@cache
def _mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def _example(number: Any) -> Any:
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _USUAL_SIZE if number.node.hint is None else number.node.hint
    return number
