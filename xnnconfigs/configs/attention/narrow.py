"""One token's attention, with the keys as a linear's input and the queries as its weights.

XNNPACK packs the right side of a matmul on each call. For one token that costs as much as the
matmul, and the linear has a kernel for so few outputs.
"""

from xnnconfigs import Builder, Value, fx
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.configs.attention.weighing import TermOp, Values, Weighing
from xnnconfigs.core.sizes import Size

_KEYS_PER_TOKEN = 4  # With more tokens than that, a call is seldom a decode step.


def suits_cache(b: Builder, q: Value, keys: Values, weighing: Weighing) -> bool:
    """For queries [1, tokens, heads, head_dim], and each key head's rows."""
    takes_no_rows = set(weighing.steps) <= {TermOp.ADD, TermOp.AT_LEAST}
    is_narrow = q.shape[2] // len(keys) <= TUNING.most_narrow_rows
    is_long = b.upper_bound(keys[0].shape[0]) >= TUNING.least_narrow_keys
    return _may_be_one(b, q.shape[1]) and is_narrow and is_long and takes_no_rows


def attend_once(b: Builder, q: Value, keys: Values, values: Values, weighing: Weighing) -> Value:
    heads, length = q.shape[2], keys[0].shape[0]
    group = heads // len(keys)
    with b.assuming_positive(length):
        scores = _scores(b, b.reshape(q, (heads, q.shape[3])), keys)
        weights = b.reshape(weighing.weights(b, scores), (1, 1, heads, length))
        parts = [
            b.slice(weights, 2, head * group, (head + 1) * group) @ rows
            for head, rows in enumerate(values)
        ]
    return b.concat(parts, 2)


def suits_fixed_keys(b: Builder, q: Value, k: Value) -> bool:
    """As a decoder's cross-attention has them: [1, heads, length, head_dim]."""
    if q.ndim != 4 or any(map(fx.is_dynamic, k.shape)) or k.is_constant:
        return False
    if q.shape[:2] != k.shape[:2] or k.shape[0] != 1 or k.shape[1] > TUNING.most_heads:
        return False
    is_long = k.shape[2] >= max(
        TUNING.least_narrow_keys, _KEYS_PER_TOKEN * b.upper_bound(q.shape[2])
    )
    return is_long and _may_be_one(b, q.shape[2])


def scores_of_fixed_keys(b: Builder, q: Value, k: Value) -> Value:
    """q @ k.mT. In a decode step, the nodes for the tokens after the first have no rows."""
    _, heads, length, head_dim = k.shape
    keys = [k[0, head] for head in range(heads)]
    first = _scores(b, b.reshape(b.slice(q, 2, 0, 1), (heads, head_dim)), keys)
    first = b.reshape(first, (1, heads, 1, length))
    if q.shape[2] == 1:
        return first
    later = b.slice(q, 2, 1)
    others = [b.slice(later, 1, n, n + 1) @ b.transpose(rows, 0, 1) for n, rows in enumerate(keys)]
    return b.concat([first, b.concat(others, 1)], 2, total=q.shape[2])


def _may_be_one(b: Builder, tokens: Size) -> bool:
    return tokens == 1 or (fx.is_dynamic(tokens) and not b.may_be_empty(tokens))


def _scores(b: Builder, q: Value, keys: Values) -> Value:
    """[heads, length], for queries [heads, head_dim]."""
    group, parts = q.shape[0] // len(keys), []
    for head, rows in enumerate(keys):
        members = b.slice(q, 0, head * group, (head + 1) * group)
        parts.append(b.contiguous(b.transpose(b.linear(rows, members), 0, 1)))
    return b.concat(parts, 0)
