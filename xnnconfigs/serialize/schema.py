"""Facts about the flatbuffer's schema."""

from dataclasses import dataclass, fields
from functools import cache

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNDatatype
from executorch.backends.xnnpack.utils.xnnpack_constants import XNN_INVALID_VALUE_ID

NO_ID = XNN_INVALID_VALUE_ID
DATATYPES = {
    torch.float32: XNNDatatype.xnn_datatype_fp32,
    torch.float16: XNNDatatype.xnn_datatype_fp16,
    torch.bfloat16: XNNDatatype.xnn_datatype_bf16,
    torch.bool: XNNDatatype.xnn_datatype_quint8,  # With scale 1, it converts to 0.0 and 1.0.
}


@dataclass(frozen=True)
class IdFields:
    """The fields of a node class that name values."""

    inputs: list[str]
    outputs: list[str]


@cache
def id_fields(kind: type) -> IdFields:
    names = [field.name for field in fields(kind) if field.name.endswith("_id")]
    return IdFields([n for n in names if "output" not in n], [n for n in names if "output" in n])
