"""One token's attention, with the keys as a linear's input and the queries as its weights.

XNNPACK packs the right side of a matmul on each call. For one token that costs as much as the
matmul, and the linear has a kernel for so few outputs.
"""

from dataclasses import replace

from xnnconfigs import Builder, Value, fx
from xnnconfigs.configs.attention.score_mod import TermOp, Values, Weighing
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.core.sizes import Size


def suits_cache(b: Builder, q: Value, keys: Values, weighing: Weighing) -> bool:
    """For queries [1, tokens, heads, head_dim], and each key head's rows."""
    takes_no_rows = set(weighing.steps) <= {TermOp.ADD, TermOp.AT_LEAST}
    is_narrow = q.shape[2] // len(keys) <= TUNING.most_narrow_rows
    is_long = b.upper_bound(keys[0].shape[0]) >= TUNING.least_narrow_keys
    return _may_be_one(b, q.shape[1]) and is_narrow and is_long and takes_no_rows


def attend_once(b: Builder, q: Value, keys: Values, values: Values, weighing: Weighing) -> Value:
    """For the first token of queries [1, tokens, heads, head_dim], with the terms of that token."""
    heads, length = q.shape[2], keys[0].shape[0]
    grouped = [
        term if term.shape[2] == 1 else b.reshape(term, (len(keys), -1, term.shape[3]))
        for term in weighing.terms
    ]
    with b.assuming_positive(length):
        scores = _scores(b, b.reshape(q, (-1, q.shape[3])), keys, heads // len(keys))
        weights = replace(weighing, terms=grouped).weights(b, scores)
        parts = [b.slice(weights, 1, head, head + 1) @ rows for head, rows in enumerate(values)]
    return b.concat(parts, 2)


def _may_be_one(b: Builder, tokens: Size) -> bool:
    return tokens == 1 or (fx.is_dynamic(tokens) and not b.may_be_empty(tokens))


def _scores(b: Builder, q: Value, keys: Values, group: int) -> Value:
    """[1, key heads, group, length], for the first `group` rows of the queries to each."""
    parts = [
        b.linear(rows, b.slice(q, 0, head * group, (head + 1) * group))
        for head, rows in enumerate(keys)
    ]
    joined = b.reshape(b.concat(parts, 0), (1, len(keys), keys[0].shape[0], group))
    return b.contiguous(b.transpose(joined, 2, 3))
