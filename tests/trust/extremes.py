"""Snippets whose constants and inputs are 0, -0, NaN, inf or tiny."""

import torch
import torch.nn.functional as F
from torch import randn
from torchvision.ops import nms

from tests.trust.snippets import SPECIAL, WIDTH, maker

MAKERS = []


def extreme(make):
    MAKERS.append(make)
    return maker()(make)


def number(r, usual):
    """As a Python number, or as a stored tensor without or with an axis."""
    value = r.choice([0.0, *SPECIAL]) if r.random() < 0.6 else usual
    return r.choice([value, torch.tensor(value), torch.tensor([value])])


@extreme
def gained_norm(r):
    gain, other = number(r, 2.0), r.choice([1.0, 1.0, number(r, 0.5)])
    root = lambda x: torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5)  # noqa: E731
    normed = r.choice(
        [
            lambda x: gain * x * root(x),
            lambda x: x * root(x) * gain * other,
            lambda x: x * (root(x) * gain) / other,
        ]
    )
    return lambda m, i: i.exact + normed(i.exact), {}


@extreme
def scalar_algebra(r):
    a, b = number(r, 0.5), number(r, 3.0)
    step = r.choice(
        [
            lambda x: (x / a, x / b),
            lambda x: (x * a + b, x + a),
            lambda x: 1 / (x * a),
            lambda x: (x - x) * a,
            lambda x: a * (y := x.clamp(-9, 9)) * (1 + torch.erf(y / 2**0.5)),
            lambda x: torch.where(x > 0, x * a, x + b),
        ]
    )
    return lambda m, i: step(i.odd), {}


@extreme
def complex_planes(r):
    turn = r.choice([0.6 + 0.8j, 2j, torch.tensor(0.6 + 0.8j, dtype=torch.complex128)])
    size = r.choice([1.0, 1e-25, 1e25])
    ending = r.choice(
        [lambda z: z.abs().log(), lambda z: (z / z.abs()).real, lambda z: z.imag / size]
    )
    return lambda m, i: ending(torch.complex(i.x * size, i.x.flip(1) * size) * turn), {}


@extreme
def ordered(r):
    dim, descending = r.choice([1, 2]), r.random() < 0.5
    order = r.choice(
        [
            lambda x: x.sort(dim=dim, descending=descending, stable=True),
            lambda x: x[x != 0].argsort(stable=True, descending=descending),
            lambda x: x.median(dim)[0],
            lambda x: x[0][x[0, :, 0] > 1].sort(0)[0],
        ]
    )
    return lambda m, i: order(i.odd), {}


@extreme
def bags(r):
    table, mode = randn(4, WIDTH), r.choice(["sum", "mean", "max"])
    table[3, ::2] = r.choice(SPECIAL[3:] if mode == "max" else SPECIAL)
    starts = torch.tensor([0, *sorted(r.choices(range(7), k=r.randint(0, 3)))])
    return lambda m, i: F.embedding_bag(i.ids[0], m.table, starts, mode=mode), {"table": table}


@extreme
def suppression(r):
    threshold, count = r.choice([0.25, 0.5, 0.6]), r.choice([1, 2, 6])

    def run(m, i):
        corners = i.odd[0, :count, :2]
        boxes = torch.cat([corners, corners + i.exact[0, :count, :2].abs() + 2], 1)
        return nms(boxes, i.x[0, 0, :count, 0], threshold)

    return run, {}
