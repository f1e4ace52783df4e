"""A rough time for a node, in microseconds. It ranks causes; only a profile measures them."""

import math

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.sizes import LARGEST, size_of

# Per microsecond, as (on a fallback kernel, in a delegate).
_ELEMENTS = (400, 5_000)
_MULTIPLY_ADDS = (2_000, 100_000)
_CALL_US = 0.3
_READS_LITTLE = ("embedding", "slice", "select", "index", "index_select", "gather", "sym_size")


def _sizes(node: Node, tensor: torch.Tensor) -> list[int]:
    """The example's sizes. A data-dependent size counts as its bound."""

    def example(size: int | torch.SymInt) -> int:
        known = size if isinstance(size, int) else size.node.hint
        known = fx.ranges(node).upper(size_of(size)) if known is None else known
        return 1 if known == LARGEST else int(known)

    return [example(size) for size in tensor.shape]


def estimate(node: Node, delegated: bool) -> float:
    name = fx.base_name(node)
    if name in ("view", "getitem") or (delegated and fx.is_quantization(node)):
        return 0.0
    results = [_sizes(node, tensor) for tensor in fx.tensors(node)]
    operands = [_sizes(node, tensor) for n in node.all_input_nodes for tensor in fx.tensors(n)]
    read = [] if name in _READS_LITTLE else operands
    elements, depth = max(map(math.prod, results + read), default=0), 0
    if name in ("linear", "matmul", "mm", "bmm"):
        depth = operands[0][-1]
    elif name == "addmm":
        depth = operands[-1][0]
    elif name == "convolution":
        depth = math.prod(operands[1][1:])
    elif "attention" in name and len(operands) > 1:
        depth = 2 * operands[1][-2]
    work = depth * math.prod(results[0]) if depth else 0
    return _CALL_US + elements / _ELEMENTS[delegated] + work / _MULTIPLY_ADDS[delegated]
