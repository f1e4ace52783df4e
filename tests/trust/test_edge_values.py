"""Zeros, NaN, and sizes of 0 and 1, where a decomposition or the algebra could go wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim
from torchvision.ops import nms

import xnnconfigs
from tests.helpers import Net, export
from xnnconfigs.testing import Case, check

LOOSE = {"delegates": None, "may_stay": None}


def test_zeros_and_magnitudes():
    def step(m, x):
        return (
            x + m.gain * x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5),
            x / tensor(0.0),
            x / tensor(-0.0),
            (torch.complex(x, x.cos()) * m.turn).real,
            torch.complex(x * 1e-25, x * 2e-25).abs().log(),
            x.t().contiguous().index_fill(1, tensor([0]), 3),
        )

    turn = tensor(0.6 + 0.8j, dtype=torch.complex128)
    check(Case(Net(step, gain=torch.zeros(1), turn=turn), randn(4, 8), **LOOSE))


def test_nms_with_a_nan_an_exact_overlap_and_one_box():
    boxes = tensor([[0.0, 0, 10, 10], [0, 0, 10, 6], [20, 20, 30, 30], [math.nan] * 4])

    def step(boxes, scores):
        return nms(boxes, scores, 0.6), nms(boxes[:1], scores[:1], 0.6)

    check(Case(step, (boxes, tensor([0.9, 0.8, 0.7, 0.1])), **LOOSE))


def test_selections_that_are_empty_or_hold_a_nan():
    def step(x):
        rows = x[x[:, 0] > 0]
        again = (rows[:, 1] > 0).nonzero()[:, 0]
        return *rows.sort(0), rows[:, 1].median(), rows.index_select(0, again), x[x != 0].argsort()

    x = tensor([[1.0, 5], [2, 3], [-1, 4]])
    check(
        Case(
            step,
            x,
            more=[-x.abs(), x.index_fill(1, tensor([1]), math.nan)[[0, 2, 2]] + randn(3, 2) / 9],
            **LOOSE,
        )
    )


def test_a_bag_does_not_see_the_infinite_row_of_another():
    table = randn(9, 4).index_fill(0, tensor([8]), -math.inf)
    bags = Net(lambda m, ids, starts: F.embedding_bag(ids, m.table, starts), table=table)
    check(Case(bags, (tensor([1, 2, 8, 2, 0, 5]), tensor([0, 2, 4])), **LOOSE))


def test_many_bags_do_not_plan_bags_times_rows():
    bags = Net(lambda m, *given: m.bag(*given), bag=nn.EmbeddingBag(100, 64, mode="max"))
    program = export(bags, torch.randint(100, (5120,)), torch.arange(0, 5120, 20))
    plan = xnnconfigs.lower(program).executorch_program.execution_plan[0]
    assert sum(plan.non_const_buffer_sizes) < 20e6


@pytest.mark.parametrize("most", [None, 4])
def test_a_looped_gru_takes_an_unbounded_or_empty_batch(most):
    model, other = Net(lambda m, x: m.gru(x), gru=nn.GRU(2, 2)), randn(65, 0 if most else 2, 2)
    check(Case(model, randn(65, 3, 2), more=[other], dynamic={1: Dim("n", max=most)}, **LOOSE))


def test_long_float16_sums_are_added_in_float32():
    linear, convolution = nn.Linear(4096, 8, bias=False), nn.Conv2d(512, 2, 3, bias=False)
    for layer in (linear, convolution):
        nn.init.ones_(layer.weight)
    model = Net(
        lambda m, x, y, z: (m.a(x), m.b(y), m.c(z).mean((2, 3))),
        a=linear,
        b=convolution,
        c=nn.Conv2d(1, 4, 1),
    )
    shapes = (2, 4096), (1, 512, 3, 3), (1, 1, 96, 96)
    check(Case(model.half(), tuple(torch.ones(shape).half() for shape in shapes)))


def test_float16_activations_behind_a_layer_are_not_widened():
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.Hardswish()
    model, x = (
        nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.ReLU()).eval().half(),
        randn(1, 4, 8, 8),
    )
    check(Case(model, x.half(), more=[x.half() * 300], nodes={"Convert": 0, "Add": 0}))
