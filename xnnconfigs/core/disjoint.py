"""Connected components of overlapping groups."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def merged(groups: Iterable[Sequence[T]]) -> list[list[T]]:
    """Joins the groups that share a member."""
    home: dict[T, list[T]] = {}
    for group in groups:
        parts = list({id(home[n]): home[n] for n in group if n in home}.values())
        joined = max(parts, key=len, default=[])
        others = [n for part in parts if part is not joined for n in part]
        for member in dict.fromkeys([*others, *(n for n in group if n not in home)]):
            joined.append(member)
            home[member] = joined
    return list({id(group): group for group in home.values()}.values())
