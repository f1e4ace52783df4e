"""Changes a model at random while it is traced, one torch call at a time.

`RESPELLINGS` keep what it computes, so a fusion must still fire. `MUTATIONS` change that a little,
so a rewrite must notice.
"""

import random

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from xnnconfigs.testing.models import as_tuple, fresh


def _no_op(r, call, args, kwargs, extra):
    x = call(*args, **kwargs)
    return r.choice(
        [
            torch.clone,
            torch.detach,
            lambda x: x.view(x.shape),
            lambda x: x.expand(x.shape),
            lambda x: x[None][0:1].squeeze(0),
            lambda x: x.transpose(0, -1).transpose(-1, 0),
            lambda x: x.type_as(x),
            lambda x: x.to(x.dtype, copy=True),
            lambda x: nn.functional.dropout(x, 0.5, training=False),
        ]
    )(x)


def _other_spelling(r, call, args, kwargs, extra):
    name, x = call.__name__.strip("_"), args[0]
    is_number = len(args) == 2 and isinstance(args[1], int | float)
    if name == "mean" and args[1:] == (-1, True):
        spellings = [
            lambda: x.sum(-1, True) / x.shape[-1],
            lambda: x.mean(x.dim() - 1).unsqueeze(-1),
            lambda: x.sum(-1)[..., None] * (1 / x.shape[-1]),
        ]
    elif name == "rsqrt":
        spellings = [lambda: 1 / x.sqrt(), lambda: x**-0.5, lambda: x.sqrt().reciprocal()]
    elif name == "pow" and args[1] == 2:
        spellings = [lambda: x * x, x.square]
    elif name == "neg":
        spellings = [lambda: x * -1, lambda: -1.0 * x]
    elif name in ("mul", "rmul", "add", "radd") and len(args) == 2 and x.is_floating_point():
        other = torch.tensor(float(args[1])) if is_number else args[1]
        spellings = [lambda: getattr(torch, name[-3:])(other, x)]
    elif name == "getitem" and args[1] in [(..., slice(4, None)), (..., slice(None, 4))]:
        half = int(args[1][1].start is not None)
        spellings = [lambda: x.chunk(2, -1)[half], lambda: x.narrow(-1, 4 * half, 4)]
    else:
        spellings = [lambda: call(*args, **kwargs)]
    return r.choice(spellings)()


def _extra_reader(r, call, args, kwargs, extra):
    extra.append(call(*args, **kwargs))
    return extra[-1]


def _assignment(r, call, args, kwargs, extra):
    x = call(*args, **kwargs).clone()
    x[..., r.choice([slice(0, 1), slice(-1, None), slice(1, None, 2)])] = 1
    return x


def _other_axis(r, call, args, kwargs, extra):
    return call(*(-2 if type(a) is int and a == -1 else a for a in args), **kwargs)


def _other_dtype(r, call, args, kwargs, extra):
    x = call(*args, **kwargs)
    return x.to(torch.float64 if x.is_floating_point() else torch.int32).to(x.dtype)


def _other_layout(r, call, args, kwargs, extra):
    return call(*args, **kwargs).transpose(0, -1).contiguous().transpose(0, -1)


def _size_of_zero_or_one(r, call, args, kwargs, extra):
    x = call(*args, **kwargs)
    return x.narrow(r.choice([0, -1]), 0, r.choice([0, 1, 1]))


RESPELLINGS = (_no_op, _other_spelling, _other_spelling)
MUTATIONS = (
    *(_extra_reader, _assignment, _other_axis),
    *(_other_dtype, _other_layout, _size_of_zero_or_one),
)


class _Editing(TorchFunctionMode):
    def __init__(self, seed, edits, rate):
        super().__init__()
        self.r, self.edits, self.rate, self.extra = random.Random(seed), edits, rate, []

    def __torch_function__(self, call, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(call, "__name__", "")
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        if is_in_place or name in ("__get__", "__setitem__") or self.r.random() > self.rate:
            return call(*args, **kwargs)
        result = call(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.dim() or result.is_complex():
            return result
        return self.r.choice(self.edits)(self.r, call, args, kwargs, self.extra)


class _Edited(nn.Module):
    def __init__(self, model, *settings):
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, *inputs):
        with _Editing(*self.settings) as mode:
            return self.model(*inputs), mode.extra


def edited(case, seed, edits, rate):
    """The case's program, in which about `rate` of the calls are edited."""
    dynamic = [case.dynamic] if isinstance(case.dynamic, dict) else case.dynamic
    model = _Edited(fresh(case.model), seed, edits, rate)
    shapes = (tuple(dynamic),) if dynamic else None
    return torch.export.export(model, as_tuple(case.inputs), dynamic_shapes=shapes)
