"""Snippets that move, pick and reduce, with their places drawn at random."""

import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.trust.snippets import HEADS, TOKENS, WIDTH, maker, pick


@maker(2)
def moved(r):
    amounts = [r.randint(-2, 5) for _ in range(r.choice([2, 4]))]
    mode, dtype = (
        r.choice(["reflect", "replicate", "circular"]),
        pick(r, torch.float32, torch.int32),
    )
    shifts, dims = [r.randint(-9, 9) for _ in "ab"], [r.choice([1, 2, -1]) for _ in "ab"]
    size, step = r.randint(1, 5), r.randint(1, 4)
    move = r.choice(
        [
            lambda t: F.pad(t if len(amounts) == 2 else t[:, None], amounts, mode),
            lambda t: t.roll(shifts, dims),
            lambda t: t[0].roll(shifts[0]),
            lambda t: t.repeat(1, size, 7).flip(dims[0]),
            lambda t: t.unfold(dims[0], size, step),
            lambda t: F.unfold(t[:, None].float(), (size, 2), (1, step), step // 2, (step, 1)),
            lambda t: t.repeat_interleave(size, dims[0]),
        ]
    )
    return lambda m, i: move((i.exact * 4).to(dtype)) * 2, {}


def _places(r, size):
    count, start, step = r.randint(1, 12), r.randrange(size), r.randint(-2, 3)
    period = [r.randrange(size) for _ in range(r.randint(1, 3))]
    regular = [(start + n * step) % size for n in range(count)]
    repeating = [min(place + n, size - 1) for n in range(r.randint(1, 4)) for place in period]
    return torch.tensor(r.choice([regular, repeating, r.choices(range(size), k=count)]))


@maker(2)
def picked(r):
    rows, columns, heads = _places(r, TOKENS), _places(r, WIDTH), _places(r, HEADS)
    spread = r.choice([(2, 1, 1, 3), (1, 3, 1, 1), (2, 3, 4, 3), (1, 1, 4, 1)])
    index, dim = torch.randint(HEADS, spread).expand(2, 3, 4, 3), r.choice([1, 2, -1])
    choose = r.choice(
        [
            lambda t: t[:, :, rows - TOKENS],
            lambda t: t[:, :, rows[:, None], columns],
            lambda t: t[:, heads[:, None], :, columns],
            lambda t: t[..., columns[0]],
            lambda t: t[:, :, torch.arange(TOKENS) % 2 == 0].sum(2),
            lambda t: t.index_select(-1, columns.int()),
            lambda t: t.index_select(1, heads[0]),
            lambda t: t.gather(dim, index),
            lambda t: t[:, :1].take_along_dim(rows.view(1, 1, -1, 1), 2),
        ]
    )
    return lambda m, i: choose(i.x * 2) * 2, {}


@maker()
def strided(r):
    sizes = [r.randint(1, 3) for _ in range(r.randint(1, 3))]
    strides, offset = [r.choice([0, 1, 2, 3, 8]) for _ in sizes], pick(r, None, 41)
    view = r.choice(
        [
            lambda t: t,
            lambda t: t.transpose(1, 2),
            lambda t: t[1],
            lambda t: t[:, 1:, :, ::2],
            lambda t: t.permute(3, 0, 2, 1),
        ]
    )
    return lambda m, i: view(i.new * 2).as_strided(sizes, strides, offset) * 2, {}


@maker(2)
def reduced(r):
    dims, keep, lost = r.sample([0, 1, 2, -1], r.randint(1, 3)), r.random() < 0.5, r.randint(0, 1)
    size = r.randint(1, 7), r.randint(1, 9)
    reduce = r.choice(
        [
            lambda t: t.amax(dims, keep) - t.amin(dims, keep),
            lambda t: t.max(dims[0], keep)[0] + t.min(),
            lambda t: t.std(dims, correction=lost, keepdim=keep),
            lambda t: torch.mul(*torch.var_mean(t, dims, bool(lost), keep)),
            lambda t: F.adaptive_max_pool2d(t, size),
        ]
    )
    return lambda m, i: reduce(i.x), {}


@maker()
def wide_filters(r):
    kernel = r.choice([(7, 7), (1, 31), (27, 2), (6, 5), (13, 13)])
    padding = [size // 2 + r.choice([-1, 0, 3]) * (size > 2) for size in kernel]
    outputs, stride = pick(r, HEADS, 2 * HEADS), pick(r, 1, 2, (1, 3))
    layer = nn.Conv2d(HEADS, outputs, kernel, stride, padding, pick(r, 1, (2, 1)), HEADS)
    if r.random() < 0.3:
        layer = nn.Conv3d(2, 4, (2, 3, 2), pick(r, 1, 2), r.randint(0, 1), groups=r.randint(1, 2))
        return lambda m, i: m.layer(i.x.unflatten(1, (2, 2))), {"layer": layer}
    return lambda m, i: m.layer(i.x), {"layer": layer}


@maker()
def spectra(r):
    size, hop = r.choice([8, 15]), r.choice([None, 3, 20])
    settings = {name: r.random() < 0.5 for name in ("center", "normalized", "onesided")}
    length, exponent = r.randint(4, size), pick(r, 2, 1, 3)
    ending = r.choice(
        [
            lambda s: s.abs() ** exponent,
            lambda s: s.mT[:, 1:].real,
            lambda s: (s * 3).imag,
            lambda s: torch.view_as_real(s / 2),
        ]
    )

    def run(m, i):
        signal = i.exact.flatten(1) / 8
        return ending(
            torch.stft(signal, size, hop, length, m.window, return_complex=True, **settings)
        )

    return run, {"window": torch.rand(length)}


@maker()
def constant_masks(r):
    cut, dtype = r.randint(0, 6), r.choice([torch.float32, torch.int64])

    def run(m, i):
        regions = i.exact.new_zeros(TOKENS, dtype=dtype)
        regions[cut:] = 1
        apart = regions[:, None] != regions
        return i.exact[..., :TOKENS] + m.table[m.places].masked_fill(apart, -100)

    return run, {"table": randn(9), "places": torch.randint(9, (TOKENS, TOKENS))}
