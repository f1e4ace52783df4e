"""Small random programs: what the rewrites match, what only looks like it, and all else.

Each maker takes a generator and returns `function(module, inputs)`, with the buffers and weights
that it needs. `pick(r, usual, *odd)` makes the small mutations.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn, randn

attend = F.scaled_dot_product_attention
HEADS, TOKENS, WIDTH, CAPACITY = 4, 6, 8, 20
WHOLE = (torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool)
SPECIAL = (0.0, -0.0, math.nan, math.inf, -math.inf, 1e-30, -1e-25)
MAKERS = []


def inputs(batch, call):
    """x is ordinary. `exact` holds quarters, which do not round, and `odd` also special values."""
    special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (batch, TOKENS, WIDTH))]
    return SimpleNamespace(
        odd=special.where(torch.rand(special.shape) < 0.1, torch.randint(-8, 9, special.shape) / 4),
        x=randn(batch, HEADS, TOKENS, WIDTH),
        exact=torch.randint(-8, 9, (batch, TOKENS, WIDTH)) / 4,
        ids=torch.randint(0, 4, (batch, TOKENS)),
        keep=torch.rand(batch, TOKENS) > 0.4,
        new=randn(2, 2, 2, WIDTH),
        at=torch.tensor([[0, 1], [2, 17], [1, 5]][call % 3]),
    )


def maker(weight=1):
    def register(make):
        MAKERS.extend([make] * weight)
        return make

    return register


def pick(r, usual, *odd):
    return r.choice(odd) if r.random() < 0.25 else usual


@maker(3)
def fills(r):
    dtype = r.choice([*WHOLE, torch.float32, torch.float64])
    number = 1700000001.0 if dtype == torch.float64 else r.choice([0, 1, 1, 100])
    start = r.choice(
        [
            lambda t: torch.full_like(t, number, dtype=dtype),
            lambda t: t.new_full(t.shape, number, dtype=dtype),
            lambda t: torch.ones(t.shape, dtype=dtype),
            lambda t: torch.zeros_like(t, dtype=dtype),
        ]
    )
    step = r.choice(
        [
            lambda f, i: f.index_copy(1, i.at % TOKENS, i.exact[:, :2].abs().to(dtype)),
            lambda f, i: f.index_fill(1, i.at % TOKENS, 1),
            lambda f, i: f.slice_scatter(i.exact[:, :2].abs().to(dtype), 1, 0, 2),
            lambda f, i: f[:, i.at % TOKENS],
            lambda f, i: f.sum([1, 2]),
            lambda f, i: f.sum(-1, dtype=torch.int32),
            lambda f, i: f.transpose(1, 2)[0],
            lambda f, i: f * torch.tensor(3),
            lambda f, i: (f > 0).sum(1),
            lambda f, i: F.pad(f, (1, 0)),
            lambda f, i: f.cumsum(-1),
        ]
    )
    return lambda m, i: step(start(i.exact), i).double() - number, {}


def _mask(r):
    band = torch.ones(TOKENS, TOKENS).tril(r.choice([-1, 0, 2, 9])).bool()
    places, shift = torch.arange, r.choice([0, 0, 1, -1])
    compare = r.choice([torch.le, torch.lt, torch.ge, torch.gt, torch.eq])
    sides = [
        lambda i: band,
        lambda i: torch.ones(TOKENS, TOKENS, dtype=torch.bool),
        lambda i: i.keep[:, None, None],
        lambda i: ~i.keep[:, None, None],
        lambda i: compare(places(TOKENS), places(TOKENS)[:, None] + shift),
        lambda i: compare(places(TOKENS), i.ids[:, None, :, None]),
    ]
    numbers = [lambda i: i.ids[:, None, None], lambda i: i.exact[:, None, :, :TOKENS]]
    first, second, third = r.choice(sides), r.choice(sides), r.choice(numbers)
    boolean = r.choice(
        [
            first,
            lambda i: first(i) & second(i),
            lambda i: first(i) | second(i),
            lambda i: torch.logical_and(first(i), third(i)),
            lambda i: torch.logical_not(third(i)),
        ]
    )
    # Beside -1e4 a score keeps three digits, so eager itself is 1e-3 off in a row full of it.
    shown, hidden = pick(r, 0.0, 1.0), pick(r, -math.inf, -30.0, torch.finfo().min)
    return r.choice(
        [
            lambda i: boolean(i).expand(-1 if boolean(i).dim() > 2 else 1, 1, TOKENS, TOKENS),
            lambda i: boolean(i),
            lambda i: torch.where(boolean(i), shown, hidden),
            lambda i: torch.full((TOKENS, TOKENS), shown).masked_fill(~boolean(i), hidden),
        ]
    )


@maker(3)
def masked_attention(r):
    mask = _mask(r)
    return lambda m, i: attend(i.x, i.x.flip(2), i.x, mask(i)), {}


@maker(3)
def spelled_attention(r):
    mask, cap, axis = _mask(r), r.choice([0, 0, 5]), pick(r, -1, -2)
    hidden, sinks = r.choice([-math.inf, -30.0, torch.finfo().min]), r.random() < 0.2
    after = pick(r, lambda w: w, lambda w: w * 2, torch.square, lambda w: w.double().float())

    def run(m, i):
        scores, shown = i.x @ i.x.flip(2).mT / 3, mask(i)
        if cap:
            scores = (scores / cap).tanh() * cap
        is_added = shown.is_floating_point()
        scores = scores + shown if is_added else (scores + m.bias).masked_fill(~shown, hidden)
        if sinks:
            scores = torch.cat([scores, m.bias[..., :1].expand(*scores.shape[:-1], 1)], -1)
        return (after(scores.softmax(axis)[..., :TOKENS]) @ i.x).nan_to_num()

    return run, {"bias": randn(HEADS, 1, TOKENS)}


@maker()
def repeated_heads(r):
    times = pick(r, (1, 1, 2, 1, 1), (1, 2, 1, 1, 1), (1, 1, 1, 2, 1), (1, 1, 1, 1, 2))
    repeat = r.choice(
        [
            lambda t: t[:, :, None].repeat(times),
            lambda t: t[:, :, None].expand(-1, -1, 2, -1, -1),
            lambda t: t[:, None].expand(-1, 2, -1, -1, -1),
            lambda t: t.repeat_interleave(2, times.index(2) % 4),
            lambda t: t.repeat(1, 2, 1, 1),
            lambda t: t[:, :1].expand(-1, HEADS, -1, -1),
        ]
    )
    queries = pick(r, HEADS, 1)

    def run(m, i):
        k = repeat(i.x[:, :2]).reshape(i.x.shape)
        return attend(i.x[:, :queries], k, k)

    return run, {}


@maker(2)
def gelu(r):
    half, one, cubic = pick(r, 0.5, 0.5001), pick(r, 1, 1.001), pick(r, 0.044715, 0.0447, 0)
    alpha, exponent = pick(r, 1, 2), pick(r, 3, 2)
    gate = r.choice(
        [
            lambda x: torch.erf(x / 2**0.5),
            lambda x: torch.erf(torch.div(x, 0.125, rounding_mode="floor") * (0.125 / 2**0.5)),
            lambda x: torch.tanh(0.7978845608 * (x + cubic * x**exponent)),
            lambda x: torch.tanh(0.7978845608 * x * (1 + cubic * x * x)),
        ]
    )
    return lambda m, i: half * i.x * torch.add(gate(i.x), one, alpha=alpha), {}


@maker()
def rms_norm(r):
    name, exponent, axis = pick(r, "x", "ids", "keep"), pick(r, 2.0, 4.0), pick(r, -1, 0, 1)
    alpha, root = pick(r, 1, 2), pick(r, -0.5, 0.5, -1)
    divides = r.random() < 0.5

    def run(m, i):
        x = getattr(i, name)
        variance = torch.add((x**exponent).mean(axis, True), 0.1, alpha=alpha)
        return x / variance**-root if divides else variance**root * x

    return run, {}


@maker()
def rope(r):
    cut, sign, combine = pick(r, 4, 3), pick(r, torch.neg, torch.abs), pick(r, torch.add, torch.sub)
    table = pick(r, (TOKENS, WIDTH), (TOKENS, 1), (WIDTH,))

    def run(m, i):
        turned = torch.cat([sign(i.x[..., cut:]), i.x[..., :cut]], -1)
        return combine(i.x * m.cos, turned * m.sin)

    return run, {"cos": randn(TOKENS, WIDTH), "sin": randn(table)}


@maker()
def flattened_linear(r):
    weight = pick(r, (3, WIDTH), (WIDTH,), (1, WIDTH))
    bias, beta = pick(r, (3,), (1,), (1, 3)), pick(r, 1, 0.5, 0)

    def run(m, i):
        flat = i.exact.view(-1, WIDTH)
        if weight != (3, WIDTH):
            return F.linear(flat, m.w).view(-1, TOKENS, 1)
        return torch.addmm(m.b, flat, m.w.T, beta=beta).view(-1, TOKENS, 3)

    return run, {"w": randn(weight), "b": randn(bias)}


@maker(2)
def weights(r):
    offset = r.choice([1.0, 40.0, 9000.0])
    step = r.choice(
        [
            lambda m, x: m.a(x).tanh() + m.a.bias,
            lambda m, x: m.a(x) * m.a.weight[:TOKENS],
            lambda m, x: m.a(x)[:, :1] + m.a.weight,
            lambda m, x: m.a(m.a(x) * 2),
            lambda m, x: m.a((x + offset) * 2 + -2 * offset),
            lambda m, x: m.a(F.layer_norm(x, [WIDTH], m.a.bias, m.a.bias, 0.1)),
            lambda m, x: x @ m.a.weight + F.linear(x, m.a.weight.view(4, 16).T.reshape(8, 8)),
            lambda m, x: (m.a(x).relu() + x)[:, -1],
            lambda m, x: m.a(x).softmax(1)[:, 1:2],
            lambda m, x: torch.addmv(m.a.bias, m.a.weight, x[0, 0]),
        ]
    )
    return lambda m, i: step(m, i.exact), {"a": nn.Linear(WIDTH, WIDTH)}


@maker(2)
def stored_integers(r):
    rows, most = 600, r.choice([8, 128])
    scales = pick(r, (rows, 1), (1, WIDTH), (), (rows, WIDTH))
    weight = r.choice(
        [
            lambda m: m.integers.float() * m.scales,
            lambda m: (m.integers.float() - m.zeros) * m.scales,
            lambda m: m.integers * m.scales - m.zeros,
            lambda m: (m.integers - m.zeros.to(torch.int8)) * m.scales,
            lambda m: (
                (m.integers.float().view(rows, 2, 4) * m.zeros[..., None]).view(rows, WIDTH) / 64
            ),
        ]
    )
    use = r.choice(
        [
            lambda w, i: F.linear(i.exact, w),
            lambda w, i: i.exact @ w.t(),
            lambda w, i: F.embedding(i.ids * 99, w),
        ]
    )
    held = {
        "integers": torch.randint(-most, most, (rows, WIDTH), dtype=torch.int8),
        "scales": torch.randint(-3, 4, scales) / 64,
        "zeros": torch.randint(-2, 3, (rows, 1)).float(),
    }
    return lambda m, i: use(weight(m), i), held


@maker(3)
def state(r):
    def write(buffer, i):
        buffer.index_copy_(0, i.at % 6, i.new[0, 0])

    steps = [
        lambda m, i, kept: write(m.a, i),
        lambda m, i, kept: m.b.index_put_((i.at % 6,), m.a[:2].clone()),
        lambda m, i, kept: m.a.copy_(m.b),
        lambda m, i, kept: m.b.copy_(i.exact[0]),
        lambda m, i, kept: m.b.copy_(kept[-1]),
        lambda m, i, kept: m.a[0:6].copy_(kept[-1]),
        lambda m, i, kept: m.a[1:3].copy_(m.b[:2]),
        lambda m, i, kept: m.a.copy_(kept[-1] * 0.5),
        lambda m, i, kept: m.b.view(-1).add_(1),
        lambda m, i, kept: kept.append(m.a.clone()),
        lambda m, i, kept: kept.append(m.a.index_copy(0, i.at % 6, i.new[1, 0])),
    ]
    chosen, last = r.choices(steps, k=r.choice([1, 2, 3])), r.choice("ab")

    def run(m, i):
        kept = [m.b.clone() if last == "a" else m.a.clone()]
        for step in chosen:
            step(m, i, kept)
        return kept[-1], getattr(m, last) + 1

    return run, {"a": randn(6, WIDTH), "b": r.choice([randn, torch.zeros])(6, WIDTH)}


@maker(2)
def cached_attention(r):
    columns, shift = torch.arange(CAPACITY), pick(r, 0, 1, -1, 3)
    is_spelled = r.random() < 0.4
    samples, table = pick(r, 2, 1), torch.ones(CAPACITY, CAPACITY).tril(shift).bool()
    mask = r.choice(
        [
            lambda at: columns + shift <= at[:, None],
            lambda at: ~(columns > at[:, None] + shift),
            lambda at: torch.logical_and(columns <= at[:, None], columns % 3),
            lambda at: torch.logical_not(columns - at[:, None]),
            lambda at: (columns <= at[:, None]) | (columns == 18),
            lambda at: table[at],
            lambda at: table.triu(-3)[at],
            lambda at: (columns <= at[:, None]) & (columns + shift > at[:, None] - 4),
            lambda at: (columns <= at[:, None]) & (at[:, None] - columns < 3 + shift),
            lambda at: table[:2].index_copy(0, at % 2, table[18:]),
            lambda at: torch.where(columns <= at[:, None], 0, -1e9),
        ]
    )

    def run(m, i):
        m.k.index_copy_(2, i.at, i.new)
        m.v[:, :, i.at] = i.new[:samples]
        shown = mask(i.at)
        if not is_spelled:
            return attend(i.new, m.k, m.v, shown)
        scores = i.new @ m.k.mT
        scores = scores + shown if shown.is_floating_point() else scores.where(shown, -1e9)
        return scores.softmax(-1) @ m.v

    return run, {"k": randn(2, 2, CAPACITY, WIDTH), "v": randn(samples, 2, CAPACITY, WIDTH)}


_FLOAT_OPS = [
    *(torch.erf, torch.sign, torch.round, torch.trunc, torch.atan, torch.expm1, torch.tril),
    *(F.softplus, F.hardshrink, F.normalize, torch.nan_to_num, torch.frac),
    lambda t: t.cumsum(1),
    lambda t: t.flip(1).roll(2, -1),
    lambda t: t.max(1)[0][..., None],
    lambda t: t.amax(-1, True) - t.amin(1, True),
    lambda t: t.var(-1, keepdim=True),
    lambda t: t.topk(1)[0],
    lambda t: torch.where(t > 0, t, 0.25),
    lambda t: torch.div(t, 0.5, rounding_mode="floor"),
    lambda t: t.remainder(0.75),
    lambda t: t.repeat(1, 2, 1),
    lambda t: (t.double() * 3).float(),
]
_WHOLE_OPS = [
    lambda t: t / 2,
    lambda t: t * 0.5 + t,
    lambda t: t.sum(-1, keepdim=True),
    lambda t: t + torch.tensor(0.5),
    lambda t: t.float().mean(1, True),
    lambda t: torch.cat([t, t.float()], 1),
    lambda t: torch.maximum(t, torch.tensor(0.5)),
    lambda t: t.sigmoid(),
    lambda t: t.sum(1, True, dtype=torch.float32),
    lambda t: t.clamp(0.5, 2.5),
    lambda t: torch.bucketize(t.int(), torch.tensor([0.5, 1.0])),
]


@maker(6)
def any_ops(r):
    if r.random() < 0.5:
        op = r.choice(_FLOAT_OPS)
        return lambda m, i: op(i.exact * 2) + 1, {}
    op, dtype = r.choice(_WHOLE_OPS), r.choice(WHOLE)
    return lambda m, i: op(i.ids.to(dtype)), {}
