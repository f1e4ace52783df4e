"""The two attention ops, and their lowerings. Masks reach them as float32 terms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xnnconfigs import Builder, Value, composite, fx
from xnnconfigs.configs.attention import narrow
from xnnconfigs.configs.attention.score_mod import TermOp, Values, Weighing, attend
from xnnconfigs.configs.attention.tuning import TUNING

Tensors = Sequence[Tensor]


def _attention(
    q: Tensor, k: Tensor, v: Tensor, terms: Tensors, steps: str, scale: float, cap: float
) -> Tensor:
    if q.dim() > 2:
        k, v = (t.repeat_interleave(max(q.shape[-3] // t.shape[-3], 1), -3) for t in (k, v))
    scores = q.float() @ k.float().mT * scale
    if cap:
        scores = scores.tanh() * cap
    for step, term in zip(steps, terms, strict=True):
        if step == TermOp.ADD:
            scores = scores + term
        elif step == TermOp.SINK:
            scores = torch.cat([scores, term.expand(*scores.shape[:-1], 1)], -1)
        else:
            scores = scores.fmin(term) if step == TermOp.AT_MOST else scores.maximum(term)
    return (scores.softmax(-1)[..., : v.shape[-2]] @ v.float()).to(q.dtype)


def _cached_attention(
    q: Tensor, keys: Tensors, values: Tensors, terms: Tensors, steps: str, scale: float, cap: float
) -> Tensor:
    k, v = (
        torch.stack(list(heads)).unflatten(0, (q.shape[0], -1)) if heads[0].dim() == 2 else heads[0]
        for heads in (keys, values)
    )
    turned = [term.transpose(1, 2) for term in terms]
    result = _attention(q.transpose(1, 2), k, v, turned, steps, scale, cap)
    return result.transpose(1, 2).contiguous()


def _like_attention(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _like_cached(q: Tensor, keys: Tensors, values: Tensors, *rest: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], values[0].shape[-1]))


def _attend_by_rows(b: Builder, q: Value, k: Value, v: Value, weighing: Weighing) -> Value:
    rows, columns = q.shape[-2], b.upper_bound(k.shape[-2])
    if fx.is_dynamic(rows):
        return attend(b, q, k, v, weighing)
    tiles = max(1, min(rows * columns // TUNING.tile_scores, rows // TUNING.least_tile_rows))
    step = -(-rows // tiles)
    parts = [
        attend(b, b.slice(q, -2, row, row + step), k, v, weighing.part(b, -2, row, step))
        for row in range(0, rows, step)
    ]
    return b.concat(parts, -2)


@composite(_attention, like=_like_attention)
def tiled_attention(
    b: Builder, q: Value, k: Value, v: Value, terms: Values, steps: str, scale: float, cap: float
) -> Value:
    """Serializes the op that `attention` makes, a few heads or rows at a time."""
    q *= scale
    weighing = Weighing(terms, steps, cap)
    if q.ndim < 3 or fx.is_dynamic(q.shape[-3]):
        return attend(b, q, k, v, weighing)
    heads, group = q.shape[-3], q.shape[-3] // k.shape[-3]
    fit = TUNING.tile_scores // (b.upper_bound(q.shape[-2]) * b.upper_bound(k.shape[-2]))
    whole = group if group > 1 else heads  # A tile of a group broadcasts its one key head.
    step = max(n for n in range(1, whole + 1) if whole % n == 0 and (n == 1 or n <= fit))
    if step == heads:
        return _attend_by_rows(b, q, k, v, weighing)
    parts = []
    for head in range(0, heads, step):
        shared = head // group, (head + step - 1) // group + 1
        tile = b.slice(q, -3, head, head + step), b.slice(k, -3, *shared), b.slice(v, -3, *shared)
        result = _attend_by_rows(b, *tile, weighing.part(b, -3, head, step))
        parts.append(b.transpose(result, -3, -2))
    # Models put heads inside positions next, and joining them that way saves the transpose.
    return b.transpose(b.concat(parts, -2), -3, -2)


def _each_head(given: Sequence[Value]) -> Sequence[Value]:
    if given[0].ndim == 2:
        return given
    batch, heads = given[0].shape[:2]
    return [given[0][sample, head] for sample in range(batch) for head in range(heads)]


@composite(_cached_attention, like=_like_cached)
def cached_attention(
    b: Builder,
    q: Value,
    keys: Values,
    values: Values,
    terms: Values,
    steps: str,
    scale: float,
    cap: float,
) -> Value:
    """Serializes the op that `kv_cache` makes, and reads each key head's rows without a copy.

    The queries of a group are rows of one matmul, so each key is read once.
    """
    q *= scale  # Queries, terms and the result are [batch, tokens, heads, head_dim].
    keys, values = _each_head(keys), _each_head(values)
    heads = len(keys) // q.shape[0]
    samples = []
    with b.assuming_positive(q.shape[1]):
        for sample in range(q.shape[0]):
            own = slice(sample * heads, (sample + 1) * heads)
            weighing = Weighing(terms, steps, cap).part(b, -4, sample, 1)
            rows = b.slice(q, 0, sample, sample + 1)
            samples.append(_of_one_sample(b, rows, keys[own], values[own], weighing))
    return b.concat(samples, 0)


def _of_one_sample(b: Builder, q: Value, keys: Values, values: Values, weighing: Weighing) -> Value:
    """A decode step has only a first token, so the nodes for the others then have no rows."""
    if not narrow.suits_cache(b, q, keys, weighing):
        return _by_head(b, q, keys, values, weighing)
    first = narrow.attend_once(b, q, keys, values, weighing.part(b, -3, 0, 1))
    if q.shape[1] == 1:
        return first
    others = _by_head(b, b.slice(q, 1, 1), keys, values, weighing.part(b, -3, 1, None))
    return b.concat([first, others], 1, total=q.shape[1])


def _by_head(b: Builder, q: Value, keys: Values, values: Values, weighing: Weighing) -> Value:
    group, parts = q.shape[2] // len(keys), []
    for head, (k, v) in enumerate(zip(keys, values, strict=True)):
        members = b.slice(q, 2, head * group, (head + 1) * group)
        parts.append(attend(b, members, k, v, weighing.part(b, -2, head * group, group)))
    return b.concat(parts, 2)
