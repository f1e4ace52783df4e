"""Which of a node's configs gets it, and which is to blame if none does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from xnnconfigs.claims.claim import Claim, Denial
from xnnconfigs.core.config import Config, Lowering
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.registry.order import BUILTIN, STOCK

Answer = Sequence[Node] | Refusal
"""The nodes that a config would take, or why it will not."""


@dataclass(frozen=True)
class Turn:
    """One config's chance at a node."""

    config: Config
    ask: Callable[[], Answer]
    barred: Refusal | None = None  # It is off, or stock's config for the same op is.
    is_off: bool = False


def decide(node: Node, turns: Sequence[Turn]) -> Claim | Denial:
    """The first config that is not barred, and takes the node, gets it."""
    denials: list[Denial] = []
    for turn in turns:
        if turn.barred or _is_distrusted(turn, denials):
            continue
        answer = turn.ask()
        if not isinstance(answer, Refusal):
            return Claim(turn.config, node, answer)
        denials.append(Denial(turn.config.name, answer))
    return _blame(turns, denials)


def _is_distrusted(turn: Turn, denials: list[Denial]) -> bool:
    """What a lowering cannot get right, stock's visitor gets wrong. It only knows more dtypes."""
    return turn.config.plugin == STOCK and any(d.refusal.cause is not Cause.DTYPE for d in denials)


def _blame(turns: Sequence[Turn], denials: list[Denial]) -> Denial:
    """A switch is to blame if flipping it would help, or if there is no other reason.

    A plugin that lowers the op comes first here too, so its reason stands.
    """
    if denials and not turns[0].barred and turns[0].config.plugin not in (BUILTIN, STOCK):
        return denials[0]
    for turn in turns:
        if not turn.barred:
            continue
        answer = turn.ask() if isinstance(turn.config, Lowering) else None
        if isinstance(answer, Refusal):
            denials.append(Denial(turn.config.name, answer))
        elif not denials or (answer and turn.is_off):
            return Denial(turn.config.name, turn.barred)
    return denials[0]
