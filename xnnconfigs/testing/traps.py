"""Variants of a case that catch the faults most configs have at first."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from xnnconfigs.core.case import Case
from xnnconfigs.testing.models import Wrapped, as_tuple, fresh


class _Convolved(torch.nn.Module):
    """Leaves its first input's values as they are, and its layout channels-last."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = torch.nn.Buffer(torch.eye(channels)[:, :, None, None])

    def forward(self, x: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.nn.functional.conv2d(x, self.weight), *others


def _select_rows(keep: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
    rows = keep.nonzero().flatten()
    return [
        x[rows] if x.shape[:1] == keep.shape and x.dim() == inputs[0].dim() else x for x in inputs
    ]


def applies(case: Case) -> bool:
    """Whether PyTorch itself runs and exports a variant."""
    try:
        for inputs in (case.inputs, *case.more):
            fresh(case.model)(*as_tuple(inputs))
        torch.export.export(fresh(case.model), as_tuple(case.inputs))
    except Exception:
        return False
    return True


def variants(case: Case) -> Iterator[tuple[str, Case]]:
    inputs = as_tuple(case.inputs)
    x = inputs[0]
    if (
        not case.traps
        or case.max_loss
        or case.refused
        or case.dynamic
        or case.more
        or x.dtype != torch.float32
    ):
        return
    plain = replace(case, extreme=False, nodes={}, delegates=None)
    if x.dim() == 4:
        yield "after-convolution", replace(plain, model=Wrapped(case.model, _Convolved(x.shape[1])))
    halves = tuple(t.half() if t.is_floating_point() else t for t in inputs)
    yield "float16", replace(plain, model=fresh(case.model).half(), inputs=halves)
    in_order = list(x.dim_order()) == list(range(x.dim()))  # The fallback cannot index others.
    if x.dim() >= 2 and len(x) > 1 and x.is_contiguous() and in_order:
        model, rows = Wrapped(case.model, _select_rows), torch.arange(len(x))
        some, every, none = ((keep, *inputs) for keep in (rows > 0, rows >= 0, rows < 0))
        selected = replace(plain, model=model, inputs=every, more=[some])
        emptied = replace(selected, more=[some, none, every])
        yield "data-dependent-batch", emptied if _runs(model, none) else selected


def _runs(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bool:
    try:
        fresh(model)(*inputs)
    except Exception:
        return False
    return True
