"""Questions about graph nodes, for rewrites and policies. They hold for ATen and edge graphs."""

import operator
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from xnnconfigs.compat.names import OpOverload, aten_op, schema_of, tree_leaves
from xnnconfigs.core import marks
from xnnconfigs.core.sizes import LARGEST, Ranges, Shape, Size, data_symbols, is_dynamic, size_of

__all__ = [
    "arguments",
    "base_name",
    "data_sizes",
    "dtype",
    "is_dynamic",
    "is_pure",
    "is_quantization",
    "moves_data",
    "op",
    "origin",
    "shape",
    "size_range",
    "skip_copies",
    "source_line",
    "tensors",
]

aten = torch.ops.aten
ORIGINAL_OF_OPAQUE: dict[object, OpOverload] = {}
KEEPS_ELEMENTS = frozenset(
    {
        *(aten.view.default, aten.view_copy.default, aten._unsafe_view.default),
        *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
        *(aten.squeeze_copy.default, aten.squeeze_copy.dim, aten.squeeze_copy.dims),
        *(aten.unsqueeze.default, aten.unsqueeze_copy.default, aten.reshape.default),
        *(aten.alias.default, aten.alias_copy.default),
        *(aten.detach.default, aten.detach_copy.default),
        *(aten.clone.default, torch.ops.dim_order_ops._clone_dim_order.default),
    }
)
CASTS = frozenset({aten._to_copy.default, torch.ops.dim_order_ops._to_dim_order_copy.default})
WRITES = (
    aten.index_copy.default,
    aten.index_put.default,
    aten.slice_scatter.default,
    aten.select_scatter.default,
)
_MOVES = KEEPS_ELEMENTS | {
    *(aten.permute.default, aten.permute_copy.default, aten.cat.default),
    *(aten.slice.Tensor, aten.slice_copy.Tensor, aten.slice_scatter.default),
    *(aten.select.int, aten.select_copy.int, aten.select_scatter.default),
    *(aten.split_with_sizes.default, aten.split_with_sizes_copy.default, operator.getitem),
    *(aten.expand.default, aten.expand_copy.default, aten.constant_pad_nd.default),
    *(aten.flip.default, aten.repeat.default, aten.unfold_copy.default),
    *(aten.as_strided_copy.default, aten.copy.default),
    *(aten.full.default, aten.full_like.default, aten.scalar_tensor.default),
}
_QUANTIZERS = ("quantized_decomposed", "torchao")
_UNINITIALIZED = frozenset(
    {
        *(aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default),
        *(aten.empty_permuted.default, aten.new_empty.default, aten.new_empty_strided.default),
        torch.ops.dim_order_ops._empty_dim_order.default,
    }
)


def op(node: object) -> Any:
    """Returns the ATen op that a node calls, or None for anything that is not a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    target = aten_op(node.target)
    return ORIGINAL_OF_OPAQUE.get(target, target)


def is_opaque(node: Node) -> bool:
    return aten_op(node.target) in ORIGINAL_OF_OPAQUE


def op_name(node: Node) -> str:
    """Such as "aten.add.Tensor"."""
    target = op(node)
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", node.op)


def base_name(node: object) -> str:
    """Returns a name such as "add", for messages. A view and its copying form have one name.

    To match an op, compare `op(node)` with an overload: `div` also names floor division.
    """
    target = op(node)
    name = getattr(target, "__name__", "").split(".")[0]
    copies_a_view = torch.Tag.view_copy in getattr(target, "tags", ())
    return name.removesuffix("_copy") if copies_a_view else name


def arguments(node: Node) -> dict[str, Any]:
    """Returns a call's arguments by their names in the op's schema, with defaults filled in."""
    formals = schema_of(op(node)).arguments
    named = {formal.name: node.kwargs.get(formal.name, formal.default_value) for formal in formals}
    named.update(zip(named.copy(), node.args, strict=False))
    return named


def skip_copies(node: Node) -> Node:
    """Looks through clones, aliases and reshapes that change nothing."""
    while op(node) in KEEPS_ELEMENTS and shape(node.all_input_nodes[0]) == shape(node):
        node = node.all_input_nodes[0]
    return node


def tensors(node: Node) -> list[torch.Tensor]:
    """Returns the fake tensors that stand for a node's result."""
    return [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]


def shape(node: Node) -> Shape:
    """Returns ints and sympy expressions. Comparing them never fixes a dynamic size."""
    return tuple(map(size_of, node.meta["val"].shape))


def dtype(node: Node) -> torch.dtype | None:
    """Returns the dtype, or None for a node that is not one tensor, such as a size."""
    return getattr(node.meta.get("val"), "dtype", None)


def ranges(node: Node, from_zero: Iterable[Size] = ()) -> Ranges:
    for near in (node, *node.all_input_nodes):
        for value in tree_leaves(near.meta.get("val")):
            owner = getattr(value, "fake_mode", None) or getattr(value, "node", None)
            if environment := getattr(owner, "shape_env", None):
                return Ranges(environment.var_to_range, from_zero)
    return Ranges({})


def size_range(node: Node, size: Size) -> tuple[int, int | None]:
    """Returns the proven least and greatest value of a node's size. None means no bound."""
    known = ranges(node)
    upper = known.upper(size)
    return known.lower(size), None if upper == LARGEST else upper


def data_sizes(node: Node) -> list[Size]:
    """Returns the unbacked symbols in the shapes of a node's operands and results."""
    values = [t for near in (node, *node.all_input_nodes) for t in tensors(near)]
    return data_symbols(size_of(size) for t in values for size in t.shape)


def origin(node: Node, symbol: Size) -> tuple[str, str]:
    """Returns an unbacked symbol's name in the user's program, and the line that made it."""
    for maker in node.graph.nodes:
        bound = list(maker.meta.get("unbacked_bindings") or ())
        if symbol not in bound:
            continue
        names = marks.SIZE_NAMES.of(maker) or []
        if len(names) == len(bound):
            return names[bound.index(symbol)], source_line(maker)
        return str(symbol), source_line(maker)
    return str(symbol), ""


def source_line(node: Node) -> str:
    """Returns the innermost line outside torch that made a node, as "file:line: code"."""
    trace = node.meta.get("stack_trace") or ""
    frames = re.findall(r'File "(.+?)", line (\d+)[^\n]*(?:\n(?! *File ") *([^\n]*))?', trace)
    for file, line, code in reversed(frames):
        if not re.search(r"(^|[/\\])torch(ao)?[/\\]|^<eval_with_key>", file):
            return f"{file}:{line}: {code}".rstrip(": ")
    return ""


def is_pure(node: Node) -> bool:
    """Whether a call gives the same result each time, and does nothing else."""
    target = op(node)
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "dim_order_ops", *_QUANTIZERS)
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not schema_of(target).is_mutable
        and bool(schema_of(target).returns)
        and target not in _UNINITIALIZED
    )


def is_quantization(node: Node) -> bool:
    """Whether a call quantizes, dequantizes, or chooses how to."""
    from_a_quantizer = getattr(op(node), "namespace", None) in _QUANTIZERS
    return from_a_quantizer and base_name(node).startswith(("quantize_", "dequantize_", "choose_"))


def moves_data(node: Node) -> bool:
    """Whether a call only copies, rearranges or fills."""
    if is_opaque(node):
        return False  # No fallback kernel stands behind it.
    if op(node) in CASTS:
        return dtype(node) == dtype(node.all_input_nodes[0])
    return op(node) in _MOVES


def graphs(program: torch.export.ExportedProgram) -> list[Graph]:
    """The program's graph, and those of its branches and loops."""
    modules = [program.graph_module]
    for module in modules:
        modules += [child for child in module.children() if isinstance(child, GraphModule)]
    return [module.graph for module in modules]


def results(graph: Graph) -> list[Any]:
    """What a graph returns: nodes, and maybe numbers or None."""
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def module_names(node: Node) -> set[str]:
    """The path and the class of each module around a node."""
    names = set()
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        parts = str(path).split(".")
        names |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
        names.add(getattr(kind, "__name__", str(kind)).rpartition(".")[2])
    return names - {""}


def module_of(node: Node) -> str:
    """The path of the innermost module around a node."""
    stack = node.meta.get("nn_module_stack") or {}
    # torchao's weights are parametrizations, which run as a module inside their layer.
    paths = (str(path).partition(".parametrizations.")[0] for path, _ in reversed(stack.values()))
    return next((path for path in paths if not path.startswith("_empty_nn_module_stack")), "")
