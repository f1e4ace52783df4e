"""The two attention ops, and their lowerings. Masks reach them as a float32 bias."""

from collections.abc import Sequence

import torch

from xnnconfigs import Builder, Value, composite, fx

# The scores of one tile should stay in the processor's cache from the first product to the second.
_TILE_SCORES = 3_200_000
_LEAST_ROWS = 256

Tensors = Sequence[torch.Tensor]


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, scale: float
) -> torch.Tensor:
    if q.dim() > 2:
        k, v = (t.repeat_interleave(max(q.shape[-3] // t.shape[-3], 1), -3) for t in (k, v))
    scores = q.float() @ k.float().mT * scale
    return ((scores if bias is None else scores + bias).softmax(-1) @ v.float()).to(q.dtype)


def _cached_attention(
    q: torch.Tensor, keys: Tensors, values: Tensors, bias: torch.Tensor | None, scale: float
) -> torch.Tensor:
    k, v = (torch.stack(list(heads)).unflatten(0, q.shape[:2]) for heads in (keys, values))
    return _attention(q, k, v, bias, scale)


def _like_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: object
) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _like_cached(q: torch.Tensor, keys: Tensors, values: Tensors, *rest: object) -> torch.Tensor:
    return q.new_empty((*q.shape[:-1], values[0].shape[-1]))


def _attend(b: Builder, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    with b.assuming_positive(*q.shape[-2:], *v.shape[-2:]):
        scores = q @ b.transpose(k, -1, -2)
        return b.softmax(scores + bias if bias else scores, -1) @ v


def _part(b: Builder, bias: Value | None, dim: int, start: int, count: int) -> Value | None:
    if bias is None or bias.ndim < -dim or bias.shape[dim] == 1:
        return bias
    return b.slice(bias, dim, start, start + count)


def _attend_by_rows(b: Builder, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    rows, columns = q.shape[-2], b.upper_bound(k.shape[-2])
    if fx.is_dynamic(rows):
        return _attend(b, q, k, v, bias)
    tiles = max(1, min(rows * columns // _TILE_SCORES, rows // _LEAST_ROWS))
    step = -(-rows // tiles)
    parts = [
        _attend(b, b.slice(q, -2, row, row + step), k, v, _part(b, bias, -2, row, step))
        for row in range(0, rows, step)
    ]
    return b.concat(parts, -2)


@composite(_attention, like=_like_attention)
def tiled_attention(
    b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: float
) -> Value:
    """Serializes what `attention` makes, a few heads or rows at a time."""
    q *= scale
    if q.ndim < 3 or fx.is_dynamic(q.shape[-3]):
        return _attend(b, q, k, v, bias)
    heads, group = q.shape[-3], q.shape[-3] // k.shape[-3]
    fit = _TILE_SCORES // (b.upper_bound(q.shape[-2]) * b.upper_bound(k.shape[-2]))
    whole = group if group > 1 else heads  # A tile of a group broadcasts its one key head.
    step = max(n for n in range(1, whole + 1) if whole % n == 0 and (n == 1 or n <= fit))
    if step == heads:
        return _attend_by_rows(b, q, k, v, bias)
    parts = []
    for head in range(0, heads, step):
        shared = head // group, (head + step - 1) // group + 1
        tile = b.slice(q, -3, head, head + step), b.slice(k, -3, *shared), b.slice(v, -3, *shared)
        result = _attend_by_rows(b, *tile, _part(b, bias, -3, head, step))
        parts.append(b.transpose(result, -3, -2))
    # Models put heads inside positions next, and joining them that way saves the transpose.
    return b.transpose(b.concat(parts, -2), -3, -2)


@composite(_cached_attention, like=_like_cached)
def cached_attention(
    b: Builder,
    q: Value,
    keys: Sequence[Value],
    values: Sequence[Value],
    bias: Value | None,
    scale: float,
) -> Value:
    """Serializes what `kv_cache` makes: each key head's filled rows, read where they lie."""
    q *= scale
    batch, heads = q.shape[:2]
    samples = []
    for sample in range(batch):
        rows, offsets = b.slice(q, 0, sample, sample + 1), _part(b, bias, -4, sample, 1)
        parts = [
            _attend(
                b,
                b.slice(rows, 1, head, head + 1),
                keys[sample * heads + head],
                values[sample * heads + head],
                _part(b, offsets, -3, head, 1),
            )
            for head in range(heads)
        ]
        samples.append(b.concat(parts, 1))
    return b.concat(samples, 0)
