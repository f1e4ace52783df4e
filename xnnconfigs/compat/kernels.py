"""The ops that the stock runtime has a kernel for, from the lists that it is built from."""

import importlib
from functools import cache
from importlib import resources

import yaml
from executorch.exir.dialects.edge.op.api import to_variant
from torchgen.model import SchemaKind

from xnnconfigs.compat.names import OpOverload, schema_of

_LISTS = ("portable/functions.yaml", "quantized/quantized.yaml")
# The wheel does not ship the list of the optimized kernels. These have no portable form.
_OPTIMIZED = ("aten::linear.out", "aten::_fft_c2r.out")
# On the way to the edge dialect, these become other ops or vanish.
_REPLACED = ("aten::empty_like", "aten::_local_scalar_dense", "aten::_unsafe_view")


@cache
def kernel_names() -> frozenset[str]:
    found = set(_OPTIMIZED)
    for path in _LISTS:
        text = resources.files("executorch").joinpath(f"kernels/{path}").read_text()
        for entry in yaml.safe_load(text):
            name = (entry.get("op") or entry["func"]).partition("(")[0]
            found.add(name if "::" in name else f"aten::{name}")
    return frozenset(found)


@cache
def has_kernel(op: OpOverload) -> bool:
    """For an op that returns tensors. `llama::` kernels come with ExecuTorch's LLM runner."""
    schema = schema_of(op)
    is_view = not schema.is_mutable and any(result.alias_info for result in schema.returns)
    if op.namespace == "llama" or schema.name in _REPLACED or op.name() in kernel_names():
        return True
    if is_view:
        return any(name.startswith(f"{schema.name}_copy.") for name in kernel_names())
    if op.namespace == "quantized_decomposed":  # Its out variants exist only once they are loaded.
        overload = f"{schema.overload_name}_out".lstrip("_").lower()
        return f"{schema.name}.{overload}" in map(str.lower, kernel_names())
    try:
        out_variant = to_variant(op, SchemaKind.out)  # As `to_executorch` finds it.
    except (RuntimeError, AssertionError):
        return False
    return out_variant.name() in kernel_names()


def register_quantized_kernels() -> None:
    """Without this library's out variants, `to_executorch` cannot write a quantize or dequantize.

    It must be loaded after the runtime, or XNNPACK misjudges the processor in this process.
    """
    importlib.import_module("executorch.runtime")
    importlib.import_module("executorch.kernels.quantized")
