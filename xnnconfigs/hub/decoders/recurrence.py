"""Mamba's and the gated delta net's recurrences, in forms that trace for any number of tokens.

transformers loops over the tokens in Python, so a trace would fix their number. Each mixer calls
its recurrence by a name for which GPU kernels can stand in. On a copy of the model, ours do.
"""

import inspect
import math
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xnnconfigs.compat.names import scan
from xnnconfigs.hub.task import Model, sharing_weights


def in_blocks(model: Model, chunk: int) -> Model | None:
    """A copy that takes up to `chunk` tokens at once. None if it has no such mixer."""
    kernels = {
        "torch_chunk_gated_delta_rule": _DeltaRule(chunk),
        "mamba2_scan_forward": _mamba2,
        "mamba_scan_forward": _mamba,
    }
    copy, is_changed = sharing_weights(model), False
    for module in copy.modules():
        forward = inspect.unwrap(type(module).forward)
        if not kernels.keys().isdisjoint(forward.__code__.co_names):
            names = forward.__globals__ | kernels
            own = FunctionType(
                forward.__code__, names, None, forward.__defaults__, forward.__closure__
            )
            module.forward, is_changed = MethodType(own, module), True
    return copy if is_changed else None


class _Decays:
    """What is left of a state after some tokens. `logs` are [batch, heads, tokens], at most 0."""

    def __init__(self, logs: Tensor) -> None:
        order = torch.arange(logs.shape[-1], dtype=logs.dtype)
        self.causal = (order[:, None] - order + 1).clamp(0, 1)
        sums = (logs.unsqueeze(2) * self.causal).sum(-1, keepdim=True)
        self.between = (sums - sums.transpose(2, 3)).clamp(max=0).exp() * self.causal
        self.from_start = sums.exp()
        total = logs.sum(-1)[..., None, None]
        self.to_end, self.whole = (total - sums).clamp(max=0).exp(), total.exp()


class _DeltaRule:
    def __init__(self, chunk: int) -> None:
        self.levels = math.ceil(math.log2(chunk))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **unused: object,
    ) -> tuple[Tensor, Tensor]:
        """Each token writes what the state lacks of its value: a triangular system."""
        dtype, repeats = query.dtype, value.shape[2] // key.shape[2]
        q, k, v, beta, g = (x.transpose(1, 2).float() for x in (query, key, value, beta, g))
        if use_qk_l2norm_in_kernel:
            q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q, k = (_repeated(x, repeats) for x in (q * q.shape[-1] ** -0.5, k))
        decays, state, beta = _Decays(g), initial_state.float(), beta.unsqueeze(-1)
        lacking = beta * (v - decays.from_start * (k @ state))
        overlaps = beta * (k @ k.transpose(2, 3)) * decays.between
        written = self._inverse(overlaps) @ lacking
        result = (
            decays.from_start * (q @ state) + (q @ k.transpose(2, 3) * decays.between) @ written
        )
        state = state * decays.whole + (k * decays.to_end).transpose(2, 3) @ written
        return result.transpose(1, 2).to(dtype), state.to(initial_state.dtype)

    def _inverse(self, x: Tensor) -> Tensor:
        """Of 1 + the part of x below its diagonal, in blocks that double.

        A power series would take fewer steps, and overflows when a token repeats.
        """
        order = torch.arange(x.shape[-1], dtype=x.dtype)
        inverse = (1 - (order[:, None] - order).abs()).clamp(min=0)
        for level in range(self.levels):
            block = (order / 2**level).floor()
            is_odd = block - 2 * (block / 2).floor()
            follows = (1 - (block[:, None] - block - 1).abs()).clamp(min=0)
            corner = x * (follows * is_odd[:, None])
            inverse = inverse - (inverse @ corner @ inverse if level else corner)
        return inverse


def _repeated(x: Tensor, repeats: int) -> Tensor:
    return x.repeat_interleave(repeats, 1) if repeats > 1 else x


def _mamba2(
    mixer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **unused: object
) -> Tensor:
    """One decay for each head, so a block of tokens is a masked attention."""
    held, dtype = cache.get_recurrent_state(mixer.layer_idx, state_idx=0), x.dtype
    steps = F.softplus(dt + mixer.dt_bias).clamp(*mixer.time_step_limit).transpose(1, 2).float()
    x = x.unflatten(2, (mixer.num_heads, -1)).transpose(1, 2).float()
    B, C = (each.unflatten(2, (mixer.n_groups, -1)).transpose(1, 2).float() for each in (B, C))
    scores, repeats = C @ B.transpose(2, 3), mixer.num_heads // mixer.n_groups
    if mixer.n_groups > 1:
        B, C, scores = (_repeated(each, repeats) for each in (B, C, scores))
    decays, state = _Decays(steps * -mixer.A_log.float().exp()[:, None]), held.float()
    written = x * steps.unsqueeze(-1)
    recalled = (state @ C.transpose(2, 3)).transpose(2, 3) * decays.from_start
    result = (scores * decays.between) @ written + recalled + x * mixer.D[:, None, None]
    state = state * decays.whole + (written * decays.to_end).transpose(2, 3) @ B
    cache.update_recurrent_state(state.to(held.dtype), mixer.layer_idx)
    return result.transpose(1, 2).flatten(2).to(dtype)


def _mamba(
    mixer: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **unused: Any
) -> Tensor:
    """One decay for each number of the state, so it goes token by token."""
    held, bias = cache.get_recurrent_state(mixer.layer_idx, state_idx=0), mixer.dt_proj.bias
    x, dt, gate = (each[0].transpose(0, 1).float() for each in (x, dt, gate))
    steps = F.softplus(dt if bias is None else dt + bias).unsqueeze(-1)
    decays = (steps * -mixer.A_log.float().exp()).exp()
    written = steps * x.unsqueeze(-1) * B[0].float().unsqueeze(1)
    last, states = _scanned(held[0].float(), decays, written)
    cache.update_recurrent_state(last[None].to(held.dtype), mixer.layer_idx)
    result = (states * C[0].float().unsqueeze(1)).sum(-1) + x * mixer.D
    return (result * F.silu(gate)).transpose(0, 1)[None]


def _scanned(state: Tensor, decays: Tensor, written: Tensor) -> tuple[Tensor, Tensor]:
    def step(state: Tensor, token: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        state = state * token[0] + token[1]
        return state, state.clone()

    if torch.compiler.is_exporting():
        return scan(step, state.clone(), (decays, written))
    states = [state]
    for token in zip(decays, written, strict=True):
        states.append(step(states[-1], token)[0])
    return states[-1], torch.stack(states[1:])
