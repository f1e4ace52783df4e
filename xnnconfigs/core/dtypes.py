"""The tensors that XNNPACK computes on, and the refusals for all others."""

import torch

from xnnconfigs.core.refusal import Cause, Refusal

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
MAX_RANK = 6
SMALL_CONSTANT_BYTES = 4096
READABLE_ELEMENTS = 64
"""A lowering may read a constant of at most this many elements."""
_ADVICE_FOR_BYTES = (
    "Bytes are delegated only on their way to float32. Convert them right after any crop, "
    "and leave the way back to bytes to the app."
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_refusal(dtype: torch.dtype) -> Refusal:
    reason = f"it works on {dtype_name(dtype)}, not on float32, float16 or bfloat16"
    return Refusal(reason, Cause.DTYPE, _ADVICE_FOR_BYTES if dtype == torch.uint8 else "")


def rank_refusal(rank: int) -> Refusal:
    return Refusal(f"it needs a tensor of rank {rank}, and XNNPACK allows {MAX_RANK}", Cause.RANK)


def raw(data: torch.Tensor) -> bytes:
    flat = data.reshape(-1)
    if flat.stride() != (1,):
        flat = torch.empty(data.numel(), dtype=data.dtype).copy_(flat)
    return flat.view(torch.uint8).numpy().tobytes()
