"""The inverse and solve of small matrices, by Gauss-Jordan elimination."""

from collections.abc import Iterator

import torch
from torch import Tensor, randn
from torch.fx import Node

import xnnconfigs
from xnnconfigs import Case, Cause, Config, GraphEditor, Refusal, fx

aten = torch.ops.aten

_MOST_ROWS = 16
_INVERSES = (aten.linalg_inv.default, aten.inverse.default, aten.linalg_inv_ex.default)


def _solve(matrix: Tensor, right: Tensor) -> Tensor:
    """Returns x with `matrix @ x == right`, for operands with the same batch."""
    count = matrix.shape[-1]
    rows, numbers = torch.cat([matrix, right], -1), torch.arange(count)
    for at in range(count):
        largest = rows[..., at:, 0].abs().argmax(-1, keepdim=True) + at
        order = torch.where(numbers == at, largest, torch.where(numbers == largest, at, numbers))
        rows = rows.gather(-2, order.unsqueeze(-1).expand(rows.shape))
        pivot = rows[..., at : at + 1, 1:] / rows[..., at : at + 1, :1]
        rest = rows[..., 1:] - rows[..., :1] * pivot  # The column that is done is dropped.
        rows = torch.cat([rest[..., :at, :], pivot, rest[..., at + 1 :, :]], -2)
    return rows


def _invert(matrix: Tensor) -> Tensor:
    numbers = torch.arange(matrix.shape[-1])
    return _solve(matrix, (numbers[:, None] == numbers).to(matrix.dtype).expand(matrix.shape))


def _solve_any(matrix: Tensor, right: Tensor, is_left: bool, is_vector: bool) -> Tensor:
    if not is_left:
        return _solve_any(matrix.mT, right.mT, True, False).mT
    columns = right.unsqueeze(-1) if is_vector else right
    batch = torch.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
    result = _solve(matrix.expand(*batch, -1, -1), columns.expand(*batch, -1, -1))
    return result.squeeze(-1) if is_vector else result


@xnnconfigs.rewrite(*_INVERSES, aten.linalg_solve.default, name="linalg.solve", phase="expose")
def solve(graph: GraphEditor, node: Node) -> list[Node] | None:
    """Computes inv, inv_ex and solve for real matrices of up to 16 rows."""
    matrix = node.all_input_nodes[0]
    count = fx.shape(matrix)[-1]
    if fx.is_dynamic(count) or count > _MOST_ROWS or fx.tensors(matrix)[0].is_complex():
        reason = f"it takes real matrices with a fixed size of up to {_MOST_ROWS} rows"
        raise Refusal(reason, Cause.ARGUMENT, "Solve it in the app.")
    if fx.op(node) is aten.linalg_inv_ex.default and any(n.args[1] and n.users for n in node.users):
        raise Refusal("its error codes are read", advice="Use torch.linalg.inv.")
    if fx.op(node) in _INVERSES:
        return [graph.trace(_invert, matrix)]
    named = fx.arguments(node)
    right = fx.shape(named["B"])
    is_vector = len(right) == 1 or right == fx.shape(matrix)[:-1]
    return [graph.trace(_solve_any, matrix, named["B"], named["left"], is_vector)]


@solve.cases
def _cases() -> Iterator[Case]:
    def several(a: Tensor, b: Tensor) -> list[Tensor]:
        solve = torch.linalg.solve
        return [a.inverse(), solve(a, b), solve(a, b[..., 0]), solve(a[0], b.mT, left=False)]

    swapped = torch.eye(3).flip(0) * 4  # Its first pivot is 0.
    first, *more = ((swapped + randn(n, 3, 3).triu(1), randn(n, 3, 2)) for n in (2, 5, 1))
    batch = {0: torch.export.Dim("batch", min=1, max=8)}
    yield Case(several, first, more=more, dynamic=[batch, batch], delegates=None)
    yield Case(torch.linalg.inv, torch.full((1, 1), 4.0), delegates=None, traps=False)


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [solve]
