import torch
from torch import nn, randn

from tests.helpers import Net
from xnnconfigs.testing import Case, check


def net(step):
    return Net(step, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=randn(8))


def test_scales_and_offsets_join_the_weights():
    model = net(lambda m, x: m.b((m.a(x) * m.c + m.c).sin() * m.c))
    check(Case(model, randn(3, 8), nodes={"Multiply": 0, "Add": 0}))


def test_a_value_with_another_reader_keeps_its_own_value():
    def step(m, x):
        h, scaled = m.a(x), x * m.c
        return h * 2, h, m.b(scaled), scaled

    check(Case(net(step), randn(3, 8), nodes={"Multiply": 2}))


def test_a_scale_by_row_is_not_taken_for_one_by_column():
    check(Case(net(lambda m, x: (m.a(x) * m.c[:, None], m.b(x).T * m.c)), randn(8, 8)))


def test_an_offset_cancels_before_the_product():
    check(Case(net(lambda m, x: m.a(x + -4096.0)), randn(3, 8) + 4096, nodes={"Add": 1}))
    check(Case(net(lambda m, x: m.a(x * 2 + -60)), randn(3, 8) + 30, nodes={"Add": 1}))


def test_inputs_constants_and_repeats_can_be_outputs():
    def step(m, x):
        h = m.a(x)
        return h, h.clone(), x * 1, x.clone() + x.clone(), torch.full((2,), 3.0)

    check(Case(net(step), randn(3, 8)))
