"""A 16-bit weight that passes for float32, and is widened only where something reads it.

So a checkpoint stays mapped in its own dtype while a float32 model runs on it, is exported and is
quantized. Views of such a weight are not widened either.
"""

from collections.abc import Sequence
from typing import Any

import torch

from xnnconfigs.compat.names import OpOverload, no_torch_function, tree_map_only, wrapper_tensor
from xnnconfigs.core.dtypes import HALVES
from xnnconfigs.core.matmul import linear

aten = torch.ops.aten
BLOCK_ELEMENTS = 2**19
"""A block of this many floats stays in the processor's cache while it is worked on."""
_LEAST_ELEMENTS = 2**16


class Widened(torch.Tensor):
    narrow_data: torch.Tensor
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: type, narrow_data: torch.Tensor) -> "Widened":
        result = wrapper_tensor(cls, narrow_data, torch.float32)
        result.narrow_data = narrow_data
        return result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.narrow_data!r})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (op.is_view and op is not aten.view.dtype) or op is aten.clone.default:
            return tree_map_only(torch.Tensor, cls, op(args[0].narrow_data, *args[1:], **kwargs))
        if op is aten.embedding.default:
            return op(args[0].narrow_data, *args[1:], **kwargs).float()
        if op is aten.mm.default and isinstance(args[1], cls):
            return _matmul(plain(args[0]), args[1].narrow_data)
        args, kwargs = tree_map_only(cls, plain, (args, kwargs))
        return op(*args, **kwargs)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the same values."""
    return tensor.narrow_data.float() if isinstance(tensor, Widened) else tensor


def rows_per_block(width: int) -> int:
    return max(BLOCK_ELEMENTS // width, 1)


def _matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.t().split(max(rows_per_block(len(weight)), len(x)))
    return torch.cat([linear(x, block.float()) for block in blocks], 1)


def widen_lazily(model: torch.nn.Module) -> None:
    """Makes a model float32 in place. Its large 16-bit weights stay where they are."""
    made: dict[int, torch.nn.Parameter] = {}
    parameters = list(model.parameters())  # They keep their ids to themselves.
    for parameter in (p for p in parameters if p.is_floating_point()):
        is_large = parameter.dtype in HALVES and parameter.numel() >= _LEAST_ELEMENTS
        data = Widened(parameter.data) if is_large else parameter.data.float()
        made[id(parameter)] = torch.nn.Parameter(data, requires_grad=False)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, made.get(id(old), old))
        for buffer in module.buffers(recurse=False):
            if buffer.dtype in HALVES:
                buffer.data = buffer.data.float()
