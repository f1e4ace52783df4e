"""Random graphs of the ops that the built-in configs claim."""

import random

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

from xnnconfigs.testing import Case


def _axis(r, x):
    return r.randrange(x.dim())


def _module(module):
    return module.eval().requires_grad_(False)


def _with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return _module(norm)


def _rope(x):
    half, angles = x.shape[-1] // 2, torch.arange(x.shape[-1]).float()
    return x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


def _assign(x, dim):
    y = x.clone()
    y.narrow(dim, 1, 1).copy_(x.narrow(dim, 0, 1) * 2)
    return y


def _reshape(x, dim, parts):
    return x.unflatten(dim, (parts, x.shape[dim] // parts))


def _attention(x, mask, causal):
    return F.scaled_dot_product_attention(
        x, x.sin(), x, x[..., :1].mT > 0 if mask else None, 0, causal and not mask
    )


_UNARY = [
    *(
        torch.abs,
        torch.neg,
        torch.sin,
        torch.cos,
        torch.tanh,
        torch.sigmoid,
        torch.relu,
        torch.clone,
    ),
    *(F.gelu, F.silu, F.elu, F.selu, F.hardswish, F.hardtanh, F.leaky_relu, nn.GELU("tanh")),
    lambda x: x.tanh().exp(),
    lambda x: (x.abs() + 1).log(),
    lambda x: (x.abs() + 1).sqrt() + (x * x + 1).rsqrt() + (x.abs() + 1).reciprocal(),
    lambda x: x.tanh() ** 3 + (x.abs() + 1) ** -1.5,
    lambda x: (2 - x) * 0.5 / 3 + torch.full_like(x, 0.25) * torch.scalar_tensor(2.0),
    lambda x: x.clamp(-0.5, 2) * 0 + x,
    lambda x: (x * 0).floor() + (x.sigmoid() * 0.5 + 0.25).ceil(),
    lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.1),
    lambda x: x * 0.5 * (1 + torch.erf(x * 0.5**0.5)),
    lambda x: (x.mT @ x).tanh(),
    lambda x: (x @ x.mT).tanh(),
    lambda x: x.cumsum(-1).tanh(),  # It stays outside, and cuts the delegate.
]
_BINARY = [
    torch.add,
    torch.sub,
    torch.maximum,
    torch.minimum,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: x.add(y, alpha=0.5),
]

# Each takes the generator, an example of the operand, and its fixed axes. Misfits are drawn again.
STEPS = [
    *(lambda r, x, fixed, f=f: f for f in _UNARY),
    lambda r, x, fixed: _rope if fixed[-1] == x.dim() - 1 else torch.sin,
    lambda r, x, fixed: lambda t, d=_axis(r, x): t.softmax(d),
    lambda r, x, fixed: lambda t, d=_axis(r, x), k=r.random() < 0.5: t.sum(d, k).tanh(),
    lambda r, x, fixed: lambda t, d=r.sample(range(x.dim()), 2), k=r.random() < 0.5: t.mean(d, k),
    lambda r, x, fixed: lambda t, d=_axis(r, x): t - t.mean(d, True),
    lambda r, x, fixed: lambda t, p=r.sample(range(x.dim()), x.dim()): t.permute(p),
    lambda r, x, fixed: lambda t, d=_axis(r, x): t.unsqueeze(d),
    lambda r, x, fixed: lambda t, d=r.choice(fixed): t.narrow(d, 0, 1).squeeze(d),
    lambda r, x, fixed: lambda t, d=r.choice(fixed), i=r.choice([0, -1]): t.select(d, i),
    lambda r, x, fixed: (
        lambda t, d=r.choice(fixed), s=r.choice([1, 2]): t.movedim(d, 0)[1::s].movedim(0, d)
    ),
    lambda r, x, fixed: lambda t, d=r.choice(fixed): torch.sub(*t.chunk(2, d)),
    lambda r, x, fixed: lambda t, d=r.choice(fixed): _assign(t, d),
    lambda r, x, fixed: lambda t, d=r.choice(fixed), n=r.choice([2, 3]): _reshape(t, d, n),
    lambda r, x, fixed: lambda t, d=r.randrange(x.dim() - 1): t.flatten(d, d + 1),
    lambda r, x, fixed: (
        lambda t, d=_axis(r, x): t.unsqueeze(d).expand(*t.shape[:d], 2, *t.shape[d:])
    ),
    lambda r, x, fixed: lambda t, d=_axis(r, x): torch.cat([t, t.cos()], d),
    lambda r, x, fixed: lambda t, d=_axis(r, x): torch.stack([t, -t], d),
    lambda r, x, fixed: lambda t, p=[r.randrange(3) for _ in range(4)]: F.pad(t, p, value=0.5),
    lambda r, x, fixed: lambda t, c=randn(x.shape[-1]): t * c + c,
    lambda r, x, fixed: lambda t, m=r.random() < 0.5, c=r.random() < 0.5: _attention(t, m, c),
    lambda r, x, fixed: lambda t, w=randn(x.shape[-1], 4) / 2: t @ w,
    lambda r, x, fixed: _module(nn.Linear(x.shape[-1], r.choice([1, 4, 6]))),
    lambda r, x, fixed: (
        lambda t, w=randn(3, x.shape[-1]) / 2, d=r.choice(fixed): F.linear(t, w).select(d, -1)
    ),
    lambda r, x, fixed: _module(nn.LayerNorm(x.shape[-r.choice([1, 2]) :], 0.1)),
    lambda r, x, fixed: _module(nn.RMSNorm(x.shape[-1], 0.1)),
    lambda r, x, fixed: _module(nn.GroupNorm(2, x.shape[1], 0.1)),
    lambda r, x, fixed: _module(nn.InstanceNorm2d(x.shape[1], 0.1, affine=True)),
    lambda r, x, fixed: _with_statistics(nn.BatchNorm2d(x.shape[1])),
    lambda r, x, fixed: _module(nn.PReLU(x.shape[1])),
    lambda r, x, fixed: _module(nn.Conv1d(x.shape[1], 4, 3, r.choice([1, 2]), 1)),
    lambda r, x, fixed: _module(
        nn.Conv2d(x.shape[1], 4, 3, r.choice([1, 2]), 1, groups=r.choice([1, 2, 4]))
    ),
    lambda r, x, fixed: _module(nn.ConvTranspose2d(x.shape[1], 2, 3, r.choice([1, 2]), 1)),
    lambda r, x, fixed: nn.MaxPool2d(3, r.choice([1, 2]), 1, ceil_mode=r.random() < 0.3),
    lambda r, x, fixed: nn.AvgPool2d(3, r.choice([1, 2]), 1, r.random() < 0.3, r.random() < 0.5),
    lambda r, x, fixed: nn.Upsample((3, 5), mode="bilinear", align_corners=r.random() < 0.5),
]
_EXPORTED_TOGETHER = 2
KINDS = ("static", "dynamic", "two dynamic", "unbacked")


class Graphs(nn.Module):
    """Several independent graphs on one input. Each is a list of (function, operand numbers)."""

    def __init__(self, graphs):
        super().__init__()
        self.graphs = graphs
        self.parts = nn.ModuleList(
            f for graph in graphs for f, _ in graph if isinstance(f, nn.Module)
        )

    def __deepcopy__(self, memo):
        return self  # It has no state.

    def forward(self, x, keep=None):
        x = x if keep is None else x[keep]
        return [_values(graph, x)[-1] for graph in self.graphs]


def _values(graph, x):
    values = [x]
    for function, operands in graph:
        values.append(function(*(values[index] for index in operands)))
    return values


def _graph(r, samples, wanted):
    """Steps are kept if they work at every sample size, and so tie no dynamic size down."""
    graph = []
    for attempt in range(60):
        values = [_values(graph, sample) for sample in samples]
        index = len(graph) if r.random() < 0.8 else r.randrange(len(graph) + 1)
        operands, shapes = [index], [v[index].shape for v in values]
        fixed = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) == 1]
        try:
            if graph and r.random() < 0.2:
                function, operands = r.choice(_BINARY), [index, r.randrange(len(graph) + 1)]
            else:
                step = wanted if not graph and attempt < 4 else r.choice(STEPS)
                function = step(r, values[0][index], fixed)
            results = [function(*(v[i] for i in operands)) for v in values]
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            continue
        if all(1 <= y.dim() <= 5 and 0 < y.numel() < 50_000 for y in results):
            graph.append((function, operands))
        if len(graph) == 6:
            break
    return graph


def _fits(graph, samples):
    try:
        return all(
            Graphs([graph])(*sample)[0].abs().nan_to_num().le(1e3).all() for sample in samples
        )
    except (RuntimeError, IndexError, ValueError):
        return False


def random_case(seed, count):
    """`count` graphs in one program. Over consecutive seeds, each step gets to come first."""
    r, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    torch.manual_seed(seed)
    rest = r.choice(
        [[4], [4, 6], [4, 6, 4], [4, 6, 4]] if kind != "two dynamic" else [[4, 6], [4, 6, 4]]
    )
    sizes = [(5, 6)] if kind == "static" else [(5, 7), (7, 11), (3, 9)]
    samples = [
        randn(n, *(m if kind == "two dynamic" and d == 1 else s for d, s in enumerate(rest)))
        for n, m in sizes
    ]
    dynamic = {0: Dim.DYNAMIC(min=2, max=7)} if "dynamic" in kind else None
    if kind == "two dynamic":
        dynamic[2] = Dim.DYNAMIC(min=4, max=11)
    inputs = [(sample,) for sample in samples]
    if kind == "unbacked":
        inputs = [(randn(7, *rest), torch.randperm(7) < n) for n in (5, 7, 3, 1, 0, 2)]
    graphs, shapes = [], dynamic and (dynamic,)
    while len(graphs) < count:
        drawn = []
        while len(drawn) < min(_EXPORTED_TOGETHER, count - len(graphs)):
            turn = seed * count + len(graphs) + len(drawn)
            graph = _graph(
                r, samples, STEPS[turn % len(STEPS)] if r.random() < 0.9 else r.choice(STEPS)
            )
            drawn += [graph] if _fits(graph, inputs) else []
        graphs += drawn if kind == "static" or _exports(drawn, inputs, shapes) else []
    return Case(
        Graphs(graphs), inputs[0], more=inputs[1:], dynamic=dynamic, delegates=None, may_stay=None
    )


def _exports(graphs, inputs, shapes):
    """Whether the graphs export for all sizes that will run. ExecuTorch cannot square a size."""
    try:
        program = torch.export.export(Graphs(graphs), inputs[0], dynamic_shapes=shapes)
        module = program.module()
        for sample in inputs:
            module(*sample)
    except Exception:
        return False
    fakes = (node.meta.get("val") for node in program.graph.nodes)
    return not any("**" in str(fake.shape) for fake in fakes if isinstance(fake, torch.Tensor))
