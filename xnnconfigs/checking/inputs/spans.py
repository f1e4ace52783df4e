"""The runs of positions with which a stateful program is walked to its boundaries."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

_FIRST = 4


@dataclass(frozen=True)
class Route:
    capacity: int
    thresholds: Collection[int]
    shortest: int  # Of one call.
    longest: int

    def first_pass(self, most_calls: int, most_positions: int | None = None) -> list[range]:
        """From 0 to the capacity, in the shortest steps at each threshold.

        If that is too much, it leaves out the positions between the thresholds.
        """
        whole = list(islice(self._spans(self._inside, has_gaps=False), most_calls + 1))
        if len(whole) <= most_calls and self.capacity <= (most_positions or self.capacity):
            return whole
        thresholds = self._inside
        while (
            len(found := list(self._spans(thresholds, has_gaps=True))) > most_calls and thresholds
        ):
            thresholds = thresholds[1:]  # The small ones are mostly shifts by one or two.
        return found

    def second_pass(self, most_positions: int) -> list[range]:
        """From 0 again, in calls that have the thresholds inside them."""
        end = min(self.capacity, most_positions, max(self._inside, default=0) + 2 * _FIRST)
        start = min(self.shortest, end)
        return [*self._covering(0, start, self.shortest), *self._covering(start, end, self.longest)]

    @property
    def _inside(self) -> list[int]:
        return sorted({at for at in self.thresholds if 1 < at < self.capacity - 1})

    def _spans(self, thresholds: list[int], has_gaps: bool) -> Iterator[range]:
        done = 0
        for span in self._covering(0, min(max(_FIRST, self.shortest), self.capacity), self.longest):
            yield span
            done = span.stop
        for at in (*thresholds, self.capacity):
            near, past = max(at - self.shortest, done), min(at + self.shortest + 1, self.capacity)
            start = max(near - 2, done) if has_gaps else done
            if not has_gaps or self.longest > self.shortest:
                yield from self._covering(start, near, self.longest)
            yield from self._covering(near, past, self.shortest)
            done = max(done, past)

    def _covering(self, start: int, end: int, length: int) -> Iterator[range]:
        """A rest that is too short for a call reaches back."""
        for at in range(start, end, length):
            stop = max(min(at + length, end), self.shortest)
            yield range(min(at, stop - self.shortest), stop)
