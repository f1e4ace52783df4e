"""A change of basis for an activation's channels, which its weights take back."""

from dataclasses import dataclass, field
from functools import cached_property

import torch


@dataclass(frozen=True, eq=False)
class Transform:
    """Makes an activation and the weights that read it easier to round. It changes no result.

    x @ w.T  ->  rotate(x / divisors) @ rotate(w * divisors).T
                 + x[:, float_channels] @ w[:, float_channels].T, in float
    """

    divisors: torch.Tensor | None = None
    """A positive number for each channel."""
    blocks: torch.Tensor | None = None
    """An orthogonal matrix that rotates each run of that many channels."""
    across: torch.Tensor | None = None
    """An orthogonal matrix that then mixes those runs with each other."""
    float_channels: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    """The indices of the channels that get a small float matmul of their own."""

    def __bool__(self) -> bool:
        return self.divisors is not None or self.blocks is not None or self.has_float_channels

    @property
    def has_float_channels(self) -> bool:
        """Whether any channels stay in float."""
        return len(self.float_channels) > 0

    def of_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Returns an activation in the new basis. Its float channels count as 0."""
        return rotated(self._scaled(x, self.factors), self.blocks, self.across)

    def of_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        """Returns the rows of a weight that reads the new basis."""
        return rotated(self._scaled(matrix, self.divisors), self.blocks, self.across)

    def undone(self, x: torch.Tensor) -> torch.Tensor:
        """Returns an activation in the old basis."""
        x = rotated(x, *self.inverse_rotation)
        return x if self.divisors is None else x * self.divisors

    @cached_property
    def factors(self) -> torch.Tensor | None:
        """The factors that the activation is multiplied by. A divisor of 0 gives 0."""
        return None if self.divisors is None else self.divisors.reciprocal().nan_to_num(0, 0, 0)

    @property
    def inverse_rotation(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The `blocks` and `across` that undo the rotation."""
        blocks, across = (None if m is None else m.t() for m in (self.blocks, self.across))
        return blocks, across

    def _scaled(self, x: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
        x = x if factors is None else x * factors
        return x.index_fill(-1, self.float_channels, 0) if self.has_float_channels else x


UNCHANGED = Transform()


def rotated(
    x: torch.Tensor, blocks: torch.Tensor | None, across: torch.Tensor | None
) -> torch.Tensor:
    """`x @ kron(across, blocks)`, without that large matrix."""
    if blocks is None:
        return x
    runs = x.contiguous().unflatten(-1, (x.shape[-1] // len(blocks), len(blocks))) @ blocks
    return (runs if across is None else across.t() @ runs).flatten(-2)


def are_equal(first: Transform, second: Transform) -> bool:
    parts = ("divisors", "blocks", "across", "float_channels")
    pairs = ((getattr(first, name), getattr(second, name)) for name in parts)
    return all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs)
