"""A second decoder for an encoder-decoder, which takes cross-attention's keys transposed.

XNNPACK packs the keys on each step. Transposed ones take Arm under half the instructions.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from xnnconfigs.checking.trial import Trial
from xnnconfigs.hub.task import Tensors
from xnnconfigs.runtime.calls import Call

TRANSPOSE, DECODER = "transpose_keys", "transposed_decoder"
_LEAST_KEYS = 512  # With fewer, a step gains too little for the longer export.


def pays(cross: Tensors) -> bool:
    return cross[0].shape[2] >= _LEAST_KEYS


def viewed(cross: Sequence[torch.Tensor]) -> Tensors:
    """Keys and values take turns. It undoes itself."""
    return tuple(x if at % 2 else x.mT for at, x in enumerate(cross))


class Transpose(torch.nn.Module):
    def forward(self, *keys: torch.Tensor) -> Tensors:
        return tuple(x.mT.contiguous() for x in keys)


class Steps:
    """Turns the first decoder's calls into the second's. Many share one `cross`."""

    def __init__(self) -> None:
        self._stored: dict[torch.Tensor, Tensors] = {}

    def inputs(self, step: Sequence[torch.Tensor]) -> Tensors:
        ids, positions, *cross = step
        if cross[0] not in self._stored:
            self._stored[cross[0]] = tuple(x.contiguous() for x in viewed(cross))
        return ids, positions, *self._stored[cross[0]]

    def trials(self, given: Iterable[Trial]) -> Iterator[Trial]:
        """Repeats each call on the other decoder, which keeps the caches of both equal."""
        for trial in given:
            yield trial
            if trial.call.method == "encoder":
                keys = list(trial.wanted[::2])
                yield Trial(f"the keys of {trial.label}", Call(keys, TRANSPOSE), Transpose()(*keys))
            else:
                call = Call(list(self.inputs(trial.call.inputs)), DECODER)
                yield replace(trial, label=f"{trial.label}, with transposed keys", call=call)
