"""Asks an XNNPartitionerConfig about a node, and finds the true reason when it says no."""

import torch
from executorch.backends.xnnpack.partition.config.xnnpack_config import XNNPartitionerConfig
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.claims.lowerings import result_nodes, shape_refusal
from xnnconfigs.compat.messages import Topic, last_reason, topic_of
from xnnconfigs.core.config import Config
from xnnconfigs.core.dtypes import dtype_name, dtype_refusal
from xnnconfigs.core.errors import blamed_on
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import dynamic_count
from xnnconfigs.registry.order import STOCK

aten = torch.ops.aten
_FAIL_ON_EMPTY = (
    *(aten.avg_pool2d.default, aten.max_pool2d.default, aten.upsample_bilinear2d.vec),
    *(aten.bmm.default, aten.mean.dim, aten.max.dim, aten.amax.default, aten._softmax.default),
    *(aten._native_batch_norm_legit_no_training.default, aten.convolution.default),
)
_CAUSES = {
    Topic.DTYPE: Cause.DTYPE,
    Topic.RANK: Cause.RANK,
    Topic.DYNAMIC_SHAPE: Cause.DYNAMIC_SHAPE,
    Topic.QUANTIZATION: Cause.QUANTIZATION,
    Topic.ARGUMENT: Cause.ARGUMENT,
}


def ask(
    config: Config, instance: XNNPartitionerConfig, node: Node, program: ExportedProgram
) -> list[Node] | Refusal:
    """The nodes that an upstream config would take with this one, or why it will not."""
    with blamed_on(str(config), f"on {fx.op_name(node)} (node {node.name})"):
        try:
            accepted = instance.check_constraints(node, program)
            nodes = instance.get_node_and_deps(node, program) if accepted else []
        except Exception as error:
            if config.plugin != STOCK:
                raise
            return Refusal(f"its check raises {type(error).__name__}: {error}", Cause.UNKNOWN)
    if nodes:
        return shape_refusal(nodes) or nodes
    return unclaimed_refusal(node) if fx.is_quantization(node) else explain(instance, node)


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
    size = f"its size {name} depends on the data"
    if line:
        size += f" (made at {line})"
    if not unbounded:
        return Refusal(size, Cause.DATA_DEPENDENT_SIZE)
    advice = (
        "After that line, add torch._check(n <= LIMIT), with n that size; or pass "
        f"size_bounds={{{name!r}: LIMIT}}. If it comes from a dynamic axis, give that Dim a max."
    )
    return Refusal(f"{size}, and has no upper bound", Cause.UNBOUNDED_SIZE, advice)


def empty_refusal(node: Node) -> Refusal | None:
    """For an upstream config whose XNNPACK node goes wrong when the data leaves no rows."""
    if fx.op(node) not in _FAIL_ON_EMPTY or not fx.data_sizes(node):
        return None
    shapes = [fx.shape(n) for n in node.all_input_nodes if fx.dtype(n)]
    if not any(fx.ranges(node).data_may_empty(size) for shape in shapes for size in shape):
        return None
    if fx.op(node) is aten.convolution.default and not dynamic_count(shapes[0][1:]):
        return None  # The serializer repairs this one's result.
    return Refusal("its XNNPACK node fails on a tensor that the data leaves empty", Cause.EMPTY)


def explain(instance: XNNPartitionerConfig, node: Node) -> Refusal:
    """Why `instance` refused. Upstream's own "invalid dtype" covers five causes."""
    if not instance.enabled_precision_types:
        return precision_refusal()
    said = last_reason(instance, node)
    topic = topic_of(said)
    if topic is not Topic.GENERAL:
        return Refusal(said, _CAUSES[topic])
    unknown = Refusal(said or "the config refused it and gave no reason", Cause.UNKNOWN)
    return _general_refusal(instance, node) or _silent_refusal(node) or unknown


def _general_refusal(instance: XNNPartitionerConfig, node: Node) -> Refusal | None:
    allowed = {torch.float32, torch.float16}
    if instance.enable_bf16:
        allowed.add(torch.bfloat16)
    if fx.is_quantization(node):
        allowed.add(torch.int8)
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
    if fx.op(node) is aten.slice_copy.Tensor and fx.arguments(node)["step"] != 1:
        return Refusal("its step is not 1")
    return None


def unclaimed_refusal(node: Node) -> Refusal:
    if not fx.tensors(node):
        advice = "Nothing: it takes next to no time."
        return Refusal("it computes a number, not a tensor", Cause.SYMBOLIC_ARGUMENT, advice)
    if fx.is_quantization(node):
        return Refusal("no delegated op takes this quantization into itself", Cause.QUANTIZATION)
    return Refusal("no config handles this op", Cause.NO_CONFIG)
