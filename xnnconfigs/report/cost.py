"""A rough time for a node, in microseconds. It ranks causes; only a profile measures them."""

import math
import operator
from collections.abc import Iterable

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.core.composite import DEFINITIONS
from xnnconfigs.core.sizes import LARGEST, size_of

# Per microsecond, as (on a fallback kernel, in a delegate).
_ELEMENTS = (400, 5_000)
_MULTIPLY_ADDS = (2_000, 100_000)
_CALL_US = 0.3
_DELEGATE_US = 2.0
aten = torch.ops.aten
_FREE = (aten.view_copy.default, operator.getitem)
_READS_LITTLE = (
    *(aten.embedding.default, aten.slice_copy.Tensor, aten.select_copy.int, aten.index.Tensor),
    *(aten.index_select.default, aten.gather.default, aten.sym_size.int),
)
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default)


def _sizes(node: Node, tensor: torch.Tensor) -> list[int]:
    """The example's sizes. A data-dependent size counts as its bound."""

    def example(size: int | torch.SymInt) -> int:
        known = size if isinstance(size, int) else size.node.hint
        known = fx.ranges(node).upper(size_of(size)) if known is None else known
        return 1 if known == LARGEST else int(known)

    return [example(size) for size in tensor.shape]


def estimate(node: Node, delegated: bool, is_spared: bool = False) -> float:
    """`is_spared` is for a write that runs in place, and for a slice that is not copied."""
    op = fx.op(node)
    if is_spared:
        written = fx.tensors(node.all_input_nodes[-1]) if op is aten.index_put.default else []
        return _CALL_US + sum(math.prod(_sizes(node, t)) for t in written) / _ELEMENTS[True]
    if op in _FREE or (delegated and fx.is_quantization(node)):
        return 0.0
    results = [_sizes(node, tensor) for tensor in fx.tensors(node)]
    operands = [_sizes(node, tensor) for n in node.all_input_nodes for tensor in fx.tensors(n)]
    read = [] if op in _READS_LITTLE else operands
    elements, depth = max(map(math.prod, results + read), default=0), 0
    if op in _PRODUCTS:
        depth = operands[0][-1]
    elif op is aten.addmm.default:
        depth = operands[-1][0]
    elif op is aten.convolution.default:
        depth = math.prod(operands[1][1:])
    elif "attention" in fx.op_name(node) and len(operands) > 1:
        depth = 2 * operands[1][-2]
    elif op in DEFINITIONS and _has_a_weight(operands, results[0]):
        depth = operands[0][-1]
    work = depth * math.prod(results[0]) if depth else 0
    return _CALL_US + elements / _ELEMENTS[delegated] + work / _MULTIPLY_ADDS[delegated]


def _has_a_weight(operands: list[list[int]], result: list[int]) -> bool:
    """Whether the second operand has the shape of a linear's weight."""
    return (
        len(operands) > 1
        and len(operands[1]) == 2
        and operands[1] == result[-1:] + operands[0][-1:]
    )


def estimate_cut(handed_over: Iterable[Node]) -> float:
    """A further call of a delegate, and a pass over what leaves one and enters the next."""
    elements = sum(math.prod(_sizes(n, t)) for n in handed_over for t in fx.tensors(n))
    return _DELEGATE_US + elements / _ELEMENTS[True]
