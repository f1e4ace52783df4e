"""Joins random snippets into one model, since most of the cost of a lowering is fixed."""

import copy
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.export import Dim

from tests.helpers import Net
from tests.trust import extremes, moves, snippets  # noqa: F401  They register their makers.
from xnnconfigs.testing import Case

_NAMES = list(vars(snippets.inputs(2, 0)))


class Program(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, *tensors):
        given = SimpleNamespace(**dict(zip(_NAMES, tensors, strict=True)))
        return [part(given) for part in self.parts]


def _runs(part, call):
    try:
        Program([copy.deepcopy(part)])(*call)
    except (RuntimeError, NotImplementedError, IndexError):
        return False
    return True


def random_case(seed, count, makers=snippets.MAKERS):
    """`count` snippets. One program in three has a dynamic batch."""
    r, is_dynamic = random.Random(seed), seed % 3 == 2
    torch.manual_seed(seed)
    batches = (3, 5, 2) if is_dynamic else (3, 3, 3)
    calls = [tuple(vars(snippets.inputs(n, call)).values()) for call, n in enumerate(batches)]
    parts = []
    while len(parts) < count:
        function, held = r.choice(makers)(r)
        part = Net(function, **held).requires_grad_(False)
        if _runs(part, calls[0]):
            parts.append(part)
    batch = {0: Dim.DYNAMIC(min=2, max=5)}
    dynamic = [batch] * 5 + [None] * 2 if is_dynamic else None
    return Case(
        Program(parts), calls[0], more=calls[1:], dynamic=dynamic, delegates=None, may_stay=None
    )
