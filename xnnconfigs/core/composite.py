"""Composite ops: a PyTorch function that stays one node, and is lowered as a whole."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.config import Body, Lowering, lowering

DEFINITIONS: dict[OpOverload, Body] = {}
"""What each composite op computes. A node that no lowering takes is replaced by this."""


class Composite(Lowering):
    """The lowering of a composite op. Calling it calls the op, in a model too."""

    @property
    def op(self) -> OpOverload:
        return self.ops[0]

    def __deepcopy__(self, memo: dict[int, object]) -> "Composite":
        return self  # A model may hold it, as it would hold a function.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)


def composite(
    function: Body,
    *,
    name: str | None = None,
    like: Body | None = None,
    keeps_half: bool = False,
    default: bool = True,
    requires: Iterable[str] = (),
) -> Callable[[Body], Composite]:
    """Makes an op of an annotated PyTorch function, and a config of its lowering.

    A rewrite adds the op with `graph.fuse(config, *args)`, and a model with `config(*args)`.
    For the name "mine.snake", the op is `torch.ops.mine.<the function's name>`. Tracing runs
    `function` on fake tensors, or `like`, which need only give the right shape and dtype.
    """
    prefix, dot, _ = (name or "").partition(".")
    namespace = prefix.replace("-", "_") if dot else "xnnconfigs"
    op_name = function.__name__.strip("_")
    definition = torch.library.custom_op(f"{namespace}::{op_name}", function, mutates_args=())
    definition.register_fake(like or function)
    op = getattr(getattr(torch.ops, namespace), op_name).default
    DEFINITIONS[op] = function

    def make(body: Body) -> Composite:
        decorate = lowering(
            op, name=name, keeps_half=keeps_half, default=default, requires=requires
        )
        return Composite(**vars(decorate(body)))

    return make
