"""What a task makes of a model: its methods, and the calls that check them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from xnnconfigs.core.errors import InputError
from xnnconfigs.runtime.calls import Call

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Sizes:
    """The user's limits. None leaves one to the task."""

    capacity: int | None = None
    chunk: int | None = None
    batch: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("capacity", 8), ("chunk", 1), ("batch", 1)):
            given = getattr(self, name)
            if given is not None and (not isinstance(given, int) or given < least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {given}")

    def positions(self, most: int | None, usual: int) -> int:
        """The capacity, for a model that knows `most` positions."""
        if self.capacity and most and self.capacity > most:
            raise InputError(f"the model knows {most} positions, so its capacity cannot be more")
        return self.capacity or min(most or usual, usual)


@dataclass(frozen=True)
class Subject:
    """A transformers model, with its tokenizer or processor if it has one."""

    model: Any
    processor: Any
    sizes: Sizes
    task: str


@dataclass(frozen=True)
class Expectation:
    call: Call
    outputs: Tensors  # Eager's.


@dataclass
class Plan:
    programs: dict[str, ExportedProgram]
    expectations: list[Expectation]
    usage: str
    """Python that runs the file, given `path` and the tokenizer's `folder`."""
    constants: dict[str, Any] = field(default_factory=dict)
    copies_inputs: bool = True


class Method(torch.nn.Module):
    """One call of a model as `forward`."""

    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def traced(module: torch.nn.Module, inputs: Tensors, most: list[dict[int, int]]) -> ExportedProgram:
    """`most` gives each input's dynamic axes their bounds. A bound of 1 fixes the axis."""
    shapes = tuple(
        {axis: Dim.DYNAMIC(min=1, max=bound) for axis, bound in axes.items() if bound > 1}
        for axes in most
    )
    return torch.export.export(module, tuple(x.clone() for x in inputs), dynamic_shapes=(shapes,))


def tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    """Ordinary ids, the same each time."""
    vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
    return 3 + torch.arange(batch * length).view(batch, length) * 37 % (vocabulary // 2)


def noise(model: Any, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(model.dtype) * 2 - 1
