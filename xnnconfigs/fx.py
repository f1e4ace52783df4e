"""Questions about graph nodes, for rewrites and policies. They hold for ATen and edge graphs."""

import re
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from xnnconfigs._private import OpOverload, aten_op, schema_of, tree_leaves
from xnnconfigs.sizes import LARGEST, Ranges, Shape, Size, data_symbols, is_dynamic, size_of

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

ORIGINAL_OF_TWIN: dict[Any, Any] = {}
SIZE_NAMES = "xnnconfigs.sizes"
RESHAPES = frozenset(
    "view reshape _unsafe_view squeeze unsqueeze alias detach clone _clone_dim_order".split()
)
_MOVES = RESHAPES | frozenset(
    "permute slice select split_with_sizes cat expand constant_pad_nd slice_scatter "
    "select_scatter copy full full_like scalar_tensor getitem".split()
)


def op(node: Any) -> Any:
    """The ATen op that a node calls, or None for anything that is not a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    target = aten_op(node.target)
    return ORIGINAL_OF_TWIN.get(target, target)


def is_twin(node: Node) -> bool:
    return aten_op(node.target) in ORIGINAL_OF_TWIN


def op_name(node: Node) -> str:
    """Such as "aten.add.Tensor"."""
    target = op(node)
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", node.op)


def base_name(node: Any) -> str:
    """Such as "add". Views and their copying forms have one name."""
    name = getattr(op(node), "__name__", "").split(".")[0]
    return name if name.startswith("_to") else name.removesuffix("_copy")


def arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by their names in the op's schema, with defaults filled in."""
    return {
        formal.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(schema_of(op(node)).arguments)
    }


def skip_copies(node: Node) -> Node:
    """Looks through clones, aliases and reshapes that change nothing."""
    while base_name(node) in RESHAPES and shape(node.all_input_nodes[0]) == shape(node):
        node = node.all_input_nodes[0]
    return node


def tensors(node: Node) -> list[torch.Tensor]:
    """The fake tensors that stand for a node's result."""
    return [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]


def shape(node: Node) -> Shape:
    """Ints and sympy expressions: comparing them never fixes a dynamic size."""
    return tuple(map(size_of, node.meta["val"].shape))


def dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def ranges(node: Node) -> Ranges:
    for near in (node, *node.all_input_nodes):
        for value in tree_leaves(near.meta.get("val")):
            owner = getattr(value, "fake_mode", None) or getattr(value, "node", None)
            if environment := getattr(owner, "shape_env", None):
                return Ranges(environment.var_to_range)
    return Ranges({})


def size_range(node: Node, size: Size) -> tuple[int, int | None]:
    """The proven least and greatest value of one of a node's sizes. None is no bound."""
    known = ranges(node)
    upper = known.upper(size)
    return known.lower(size), None if upper == LARGEST else upper


def data_sizes(node: Node) -> list[Size]:
    """The data-dependent symbols in the shapes of a node's operands and results."""
    values = [t for near in (node, *node.all_input_nodes) for t in tensors(near)]
    return data_symbols(size_of(size) for t in values for size in t.shape)


def origin(node: Node, symbol: Size) -> tuple[str, str]:
    """A data-dependent symbol's name in the user's program, and the source line that made it."""
    for maker in node.graph.nodes:
        bound = list(maker.meta.get("unbacked_bindings") or ())
        if symbol in bound:  # Each retrace renames the symbols, so their first names are kept.
            names = (maker.meta.get("custom") or {}).get(SIZE_NAMES, bound)
            name = names[bound.index(symbol)] if len(names) == len(bound) else symbol
            return str(name), source_line(maker)
    return str(symbol), ""


def source_line(node: Node) -> str:
    """The innermost line outside torch that made a node, as "file:line: code"."""
    trace = node.meta.get("stack_trace") or ""
    frames = re.findall(r'File "(.+?)", line (\d+)[^\n]*(?:\n(?! *File ") *([^\n]*))?', trace)
    outside = [f for f in frames if not re.search(r"[/\\]torch(ao)?[/\\]", f[0])]
    outside = [f for f in outside if not f[0].startswith("<eval_with_key>")]
    return "{}:{}: {}".format(*outside[-1]).rstrip(": ") if outside else ""


def is_pure(node: Node) -> bool:
    """Whether a call gives the same result each time, and does nothing else."""
    target = op(node)
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "dim_order_ops", "quantized_decomposed", "torchao")
        and torch.Tag.nondeterministic_seeded not in target.tags
        and not schema_of(target).is_mutable
        and bool(schema_of(target).returns)
        and "empty" not in target.__name__
    )


def is_quantization(node: Node) -> bool:
    """Whether a call quantizes, dequantizes, or chooses how to."""
    return base_name(node).startswith(("quantize_", "dequantize_", "choose_qparams"))


def moves_data(node: Node) -> bool:
    """Whether a call only copies, rearranges or fills."""
    if is_twin(node):
        return False  # No fallback kernel stands behind it.
    if base_name(node) in ("_to_copy", "_to_dim_order_copy"):
        return dtype(node) == dtype(node.all_input_nodes[0])
    return base_name(node) in _MOVES


def external_file(node: Node) -> str | None:
    """The .ptd file that ExecuTorch's tagging passes chose for a constant."""
    return (node.meta.get("custom") or {}).get("delegate_constant_tag")


def graphs(program: torch.export.ExportedProgram) -> list[Graph]:
    """The program's graph, and those of its branches and loops."""
    modules = [program.graph_module]
    for module in modules:
        modules += [child for child in module.children() if isinstance(child, GraphModule)]
    return [module.graph for module in modules]
