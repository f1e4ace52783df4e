"""torch.export, for models whose recurrent layers it would fix at one length."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from xnnconfigs.configs.decompositions.rnn import recurrent

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _KeepingLengths(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # The form for packed sequences has its state third, and its weights fourth.
        if func not in _RECURRENT or kwargs or not isinstance(args[3], bool):
            return func(*args, **kwargs or {})
        x, state, weights, has_biases, layers, dropout, is_training, *settings = args
        if dropout and is_training:
            return func(*args)
        states = [state] if isinstance(state, torch.Tensor) else list(state)
        return tuple(recurrent(func.__name__, x, states, weights, has_biases, layers, *settings))


def export_program(model: torch.nn.Module, *args: Any, **kwargs: Any) -> ExportedProgram:
    """As `torch.export.export`, but an nn.LSTM, nn.GRU or nn.RNN may have a dynamic length.

    Only xnnconfigs can lower the program.
    """
    with _KeepingLengths():
        return torch.export.export(model, *args, **kwargs)
