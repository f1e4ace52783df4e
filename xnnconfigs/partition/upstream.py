"""Asks an XNNPartitionerConfig about a node, and finds the true reason when it says no."""

import re
import sys
from typing import Any

import torch
from executorch.exir.backend.utils import WhyNoPartition
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.builder.core import FLOATS, dtype_name, dtype_refusal
from xnnconfigs.partition.lowerings import result_nodes, shape_refusal
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.sizes import dynamic_count

_GENERAL = "invalid dtype|mixed input dtypes|dims, got|Unsupported (in|out)put dtype"
_FAIL_ON_EMPTY = "pool|upsample|bmm|mean|max$|softmax|batch_norm|convolution"


def target_name(node: Node) -> str:
    """The key under which upstream files its configs."""
    return ".".join(getattr(fx.op(node), "__name__", "").split(".")[-2:])


def precision_refusal() -> Refusal:
    advice = "Add this precision to config_precisions."
    return Refusal("config_precisions leaves its precision out", Cause.SWITCHED_OFF, advice)


def size_refusal(node: Node) -> Refusal | None:
    """For a node with a data-dependent size. A size with no bound comes first."""
    symbols = fx.data_sizes(node)
    unbounded = [symbol for symbol in symbols if fx.size_range(node, symbol)[1] is None]
    if not symbols:
        return None
    name, line = fx.origin(node, (unbounded or symbols)[0])
    size = f"its size {name} depends on the data" + (f" (made at {line})" if line else "")
    if not unbounded:
        return Refusal(size, Cause.DATA_DEPENDENT_SIZE)
    advice = (
        "After that line, add torch._check(n <= LIMIT), with n that size; or pass "
        f"size_bounds={{{name!r}: LIMIT}}. If it comes from a dynamic axis, give that Dim a max."
    )
    return Refusal(f"{size}, and has no upper bound", Cause.UNBOUNDED_SIZE, advice)


def empty_refusal(node: Node) -> Refusal | None:
    """For an upstream config whose XNNPACK node goes wrong when the data leaves no rows."""
    if not re.search(_FAIL_ON_EMPTY, fx.base_name(node)) or not fx.data_sizes(node):
        return None
    shapes = [fx.shape(n) for n in node.all_input_nodes if fx.dtype(n)]
    if not any(fx.ranges(node).may_be_empty(size) for shape in shapes for size in shape):
        return None
    if fx.base_name(node) == "convolution" and not dynamic_count(shapes[0][1:]):
        return None  # The serializer repairs this one's result.
    return Refusal("its XNNPACK node fails on a tensor that the data leaves empty", Cause.EMPTY)


def explain(instance: Any, node: Node) -> Refusal:
    """Why `instance` refused. Upstream's own "invalid dtype" covers five causes."""
    if not instance.enabled_precision_types:
        return precision_refusal()
    said = _last_words(instance, node)
    if not said or re.search(_GENERAL, said):
        unknown = Refusal(said or "the config refused it and gave no reason", Cause.UNKNOWN)
        return _general_refusal(instance, node) or _silent_refusal(node) or unknown
    causes = {
        "bf16|fp16|dtype": Cause.DTYPE,
        r"\brank\b(?<!for tensor of rank)|too many dims": Cause.RANK,
        "(?i)dynamic (out|dim)|symbolic|SymInt": Cause.DYNAMIC_SHAPE,
        "quant": Cause.QUANTIZATION,
    }
    cause = next((c for words, c in causes.items() if re.search(words, said)), Cause.ARGUMENT)
    return Refusal(said, cause)


def _last_words(instance: Any, node: Node) -> str:
    """Each upstream module keeps its latest reason in a `why` object."""
    for kind in type(instance).__mro__:
        why = getattr(sys.modules.get(kind.__module__), "why", None)
        if isinstance(why, WhyNoPartition) and why.node is node:
            return str(why.reason)
    return ""


def _general_refusal(instance: Any, node: Node) -> Refusal | None:
    allowed = {*FLOATS, *([torch.bfloat16] if instance.enable_bf16 else [])}
    allowed |= {torch.int8} if fx.is_quantization(node) else set()
    near = [*node.all_input_nodes, *result_nodes(node)]
    for tensor in (t for n in near for t in fx.tensors(n)):
        if tensor.dtype not in allowed:
            return dtype_refusal(tensor.dtype)
    dtypes = {t.dtype for n in node.all_input_nodes for t in fx.tensors(n)}
    if len(dtypes) > 1:
        mix = " and ".join(sorted(map(dtype_name, dtypes)))
        return Refusal(f"its operands mix {mix}", Cause.MIXED_DTYPES)
    if refusal := size_refusal(node) or shape_refusal(near):
        return refusal
    if not all(map(fx.tensors, node.all_input_nodes)):
        return Refusal("an argument is a size known only at run time", Cause.SYMBOLIC_ARGUMENT)
    return None


def _silent_refusal(node: Node) -> Refusal | None:
    if fx.base_name(node) == "slice" and fx.arguments(node)["step"] != 1:
        return Refusal("its step is not 1")
    return None


def unclaimed_refusal(node: Node) -> Refusal:
    if not fx.tensors(node):
        advice = "Nothing: it takes next to no time."
        return Refusal("it computes a number, not a tensor", Cause.SYMBOLIC_ARGUMENT, advice)
    if fx.is_quantization(node):
        return Refusal("no delegated op takes this quantization into itself", Cause.QUANTIZATION)
    return Refusal("no config handles this op", Cause.NO_CONFIG)
