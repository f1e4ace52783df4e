import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, kernels, runner
from xnnconfigs.testing import Case, check

T, COLUMNS = 40, torch.arange(40)
LOWEST = torch.finfo(torch.float32).min


def start_of(at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start + at.shape[0] <= T)
    return start


def by_index_copy(buffer, at, x):
    buffer.index_copy_(2, at, x)


def by_index_put(buffer, at, x):
    buffer[:, :, at - T] = x


def by_assignment(buffer, at, x):
    start = start_of(at)
    buffer[:, :, start : start + x.shape[2]] = x


def causal(m, at):
    return at[:, None] >= COLUMNS


MASKS = {
    "causal": causal,
    "window": lambda m, at: causal(m, at) & (at[:, None] - 3 < COLUMNS),
    "padding": lambda m, at: causal(m, at) & (COLUMNS > 1),
    "negated": lambda m, at: ~(at[:, None] < COLUMNS),
    "neg inf": lambda m, at: torch.zeros(at.shape[0], T).masked_fill(
        at[:, None] < COLUMNS, -torch.inf
    ),
    "lowest": lambda m, at: torch.where(causal(m, at) & (COLUMNS > 1), 0.0, LOWEST),
    "table": lambda m, at: m.table[at],
    "narrowed table": lambda m, at: m.table.narrow(0, start_of(at), at.shape[0]),
    "sees the end": lambda m, at: causal(m, at) | (COLUMNS == T - 1),
    "by head": lambda m, at: torch.where(causal(m, at), m.slopes * COLUMNS, -torch.inf),
}


def cached(write=by_index_copy, mask=causal, batch=1, dtype=torch.float32):
    def step(m, x, at):
        h = m.project(x)
        write(m.k, at, h[:, :2])
        write(m.v, at, h[:, 2:])
        return F.scaled_dot_product_attention(x, m.k, m.v, mask(m, at), enable_gqa=True)

    k, v = randn(2, batch, 2, T, 8).to(dtype).unbind()
    table = torch.ones(T, T, dtype=torch.bool).tril().triu(-5)
    net = Net(
        step,
        project=nn.Linear(8, 8).to(dtype),
        k=k.clone(),
        v=v.clone(),
        table=table,
        slopes=randn(1, 4, 1, 1) / 9,
    )
    spans = (0, 4), (4, 5), (5, 21), (21, 22), (24, 40), (0, 2), (2, 3)
    first, *more = ((randn(batch, 4, b - a, 8).to(dtype), torch.arange(a, b)) for a, b in spans)
    count = Dim("count", min=1, max=16)
    return Case(
        net, first, more=more, dynamic=[{2: count}, {0: count}], delegates=None, may_stay=None
    )


def assert_no_copies(outcome, reads="aten::empty"):
    used = kernels(outcome.buffer)
    assert outcome.report.fired["cached_attention"]
    assert used.count("aten::index_put_") == 2
    assert reads in used
    assert not {"aten::index_put", "aten::copy_", "aten::slice_scatter"} & set(used)
    assert not {"bmm", "_softmax", "addmm"} & outcome.computed_outside


@pytest.mark.parametrize("write", [by_index_copy, by_index_put, by_assignment])
def test_each_spelling_writes_in_place_and_reads_without_a_copy(write):
    assert_no_copies(check(cached(write), flow="lower"))


@pytest.mark.parametrize("mask", list(MASKS)[1:])
def test_any_mask_stays_right(mask):
    is_window = mask in ("window", "table", "narrowed table")  # Its rows alone are picked.
    reads = "aten::index_select" if is_window else "aten::empty"
    assert_no_copies(check(cached(mask=MASKS[mask]), flow="lower"), reads)


@pytest.mark.parametrize("flow", ["transform_and_lower", "prepared", "to_backend"])
def test_plain_to_executorch_is_right(flow):
    assert check(cached(batch=2), flow=flow).report.delegates


def test_half_precision():
    assert_no_copies(check(cached(dtype=torch.half), flow="lower"))


def test_samples_at_different_positions():
    def step(m, x, at):
        for buffer, new in ((m.k, x.sin()), (m.v, x.cos())):
            buffer[torch.arange(2), :, at] = new[:, :, 0]
        return F.scaled_dot_product_attention(x, m.k, m.v, at.view(2, 1, 1, 1) >= COLUMNS)

    first, *more = ((randn(2, 2, 1, 8), torch.tensor(at)) for at in ([0, 7], [1, 30], [39, 0]))
    net = Net(step, k=randn(2, 2, T, 8), v=randn(2, 2, T, 8))
    assert_no_copies(check(Case(net, first, more=more, delegates=2), flow="lower"))


def test_ring_buffer():
    def step(m, x, at):
        for buffer, new in ((m.k, x.sin()), (m.v, x.cos())):
            buffer.index_copy_(2, at % 4, new)
        m.held.index_copy_(0, at % 4, at)
        return F.scaled_dot_product_attention(x, m.k, m.v, (m.held >= 0)[None] & (m.held > at - 3))

    first, *more = ((randn(1, 2, 1, 8), torch.tensor([at])) for at in range(10))
    net = Net(step, k=randn(1, 2, 4, 8), v=randn(1, 2, 4, 8), held=torch.full((4,), -1))
    assert check(Case(net, first, more=more, delegates=2), flow="lower").report.fired["kv_cache"]


@pytest.mark.parametrize("in_place", [False, True])
def test_caches_passed_in_and_out(in_place):
    def step(x, at, k, v):
        write = torch.Tensor.index_copy_ if in_place else torch.Tensor.index_copy
        k, v = write(k, 2, at, x.sin()), write(v, 2, at, x.cos())
        return F.scaled_dot_product_attention(x, k, v, causal(None, at)), k, v

    first, *more = (
        (randn(1, 2, 1, 8), torch.tensor([at]), randn(1, 2, T, 8), randn(1, 2, T, 8))
        for at in (3, 39)
    )
    outcome = check(Case(step, first, more=more, delegates=2), flow="lower")
    assert outcome.report.fired["cached_attention"]


def test_the_old_cache_can_be_read_after_the_write():
    def step(m, x, at):
        old = m.k.clone()
        m.k.index_copy_(2, at, x.sin())
        return F.scaled_dot_product_attention(x, m.k, m.k, causal(None, at)) + (m.k - old).sum()

    first, *more = ((randn(1, 2, 1, 8), torch.tensor([at])) for at in (3, 4))
    check(Case(Net(step, k=randn(1, 2, T, 8)), first, more=more, delegates=None), flow="lower")


def test_a_position_past_the_capacity_is_an_error():
    case = cached()
    run = runner(xnnconfigs.lower(export(case.model, *case.inputs)).buffer)
    with pytest.raises(RuntimeError, match="out of range"):
        run(case.inputs[0], torch.arange(T - 2, T + 2))


def test_a_zero_cache_is_not_stored():
    def step(m, x, at):
        return m.k.index_copy_(0, at, x.sin()).sum(0)

    program = export(Net(step, k=torch.zeros(4096, 64)), randn(1, 64), torch.tensor([0]))
    assert len(xnnconfigs.lower(program).buffer) < 100_000
