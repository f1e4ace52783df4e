"""What lies between attention's two matmuls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from xnnconfigs import Builder, Value

Values = Sequence[Value]


class TermOp(StrEnum):
    """What a term does to the scores. An op takes a string with one of these for each term."""

    ADD = "+"
    AT_MOST = "<"
    AT_LEAST = ">"
    SINK = "|"  # It is a further column, whose weight is dropped. It comes last.


@dataclass(frozen=True)
class Weighing:
    terms: Values
    steps: str
    cap: float

    def part(self, b: Builder, dim: int, start: int, count: int | None) -> "Weighing":
        """For some samples, heads or rows. Without a count, for all from `start` on."""

        def cut(term: Value) -> Value:
            is_spread = term.ndim < -dim or term.shape[dim] == 1
            return term if is_spread else b.slice(term, dim, start, count and start + count)

        return replace(self, terms=[cut(term) for term in self.terms])

    def weights(self, b: Builder, scores: Value) -> Value:
        if self.cap:
            scores = b.tanh(scores) * self.cap
        for step, term in zip(self.steps, self.terms, strict=True):
            if step == TermOp.ADD:
                scores += term
            elif step == TermOp.AT_MOST:
                scores = b.minimum(b.nan_to_inf(scores), term, ordinary=True)
            elif step == TermOp.AT_LEAST:
                scores = b.maximum(scores, term, ordinary=True)
            else:  # In front, since a dynamic axis can be cut only there.
                sinks = b.full_like(scores, 0, range(scores.ndim - 1)) + term
                return b.slice(b.softmax(b.concat([sinks, scores], -1), -1), -1, 1)
        return b.softmax(scores, -1)


def attend(b: Builder, q: Value, k: Value, v: Value, weighing: Weighing) -> Value:
    with b.assuming_positive(*q.shape[-2:], *v.shape[-2:]):
        return weighing.weights(b, q @ b.transpose(k, -1, -2)) @ v
