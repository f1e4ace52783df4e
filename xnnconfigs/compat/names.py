"""Every private name of torch and ExecuTorch that we use."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    XNNHeader,
    _get_schema_bytes,
)
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, deserialize_pte_binary
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.passes import dim_order_ops_registry  # noqa: F401  It defines ops.
from executorch.exir.tracer import _default_decomposition_table as decomposition_table
from torch._decomp import decomposition_table as all_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.verifier import SpecViolationError
from torch._guards import detect_fake_mode
from torch._higher_order_ops.scan import scan
from torch._library.custom_ops import OPDEFS as CUSTOM_OPS
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._pytree import tree_flatten_spec
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "CUSTOM_OPS",
    "ConstantSource",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "NamedDataStore",
    "OpOverload",
    "OpOverloadPacket",
    "PTEFile",
    "SpecViolationError",
    "ValueRanges",
    "XNNPACKPassManager",
    "all_decompositions",
    "bound_sympy",
    "decomposition_table",
    "deserialize_pte_binary",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "exir_ops",
    "int_oo",
    "is_contiguous_or_false",
    "scan",
    "tree_flatten_spec",
    "tree_leaves",
    "tree_map_only",
    "tree_structure",
]

assert_scalar = torch.ops.aten._assert_scalar.default
assert_tensor_metadata = torch.ops.aten._assert_tensor_metadata.default
no_torch_function: Any = torch._C._disabled_torch_function_impl
unsafe_view = torch.ops.aten._unsafe_view.default


def wrapper_tensor(kind: type, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """An instance of a tensor subclass with no data of its own."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype)


def is_edge_op(target: object) -> bool:
    return isinstance(target, EdgeOpOverload)


def aten_op(target: object) -> Any:
    """The ATen op behind an edge op."""
    return target._op if isinstance(target, EdgeOpOverload) else target


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def forget_unbacked_sizes(tensor: object) -> None:
    """Stops a fake tensor from answering nonzero() or item() with the symbol it gave before."""
    if isinstance(tensor, FakeTensor):
        tensor.nonzero_memo = tensor.item_memo = None
        tensor.unique_memo = tensor.unique_consecutive_memo = None


def flatbuffer_to_json(blob: bytes) -> dict[str, Any]:
    """An XNNPACK delegate's graph."""
    header = XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH])
    with tempfile.TemporaryDirectory() as folder:
        schema, binary = Path(folder, "schema.fbs"), Path(folder, "graph.bin")
        schema.write_bytes(_get_schema_bytes())
        binary.write_bytes(blob[header.flatbuffer_offset :][: header.flatbuffer_size])
        _flatc_decompile(folder, str(schema), str(binary), ["--raw-binary"])
        text = binary.with_suffix(".json").read_text()
    return json.loads(re.sub(r": (-?(?:inf|nan))\b", r': "\1"', text))


STOCK_OPTIONS = ("enable_bf16", "force_non_static_weights_for_f32_linear")
"""The keywords that stock's configs read."""


def set_runtime_threads(count: int) -> None:
    """Call it before any file is loaded."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(count)
