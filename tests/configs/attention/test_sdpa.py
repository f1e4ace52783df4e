import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import (
    XnnpackDynamicallyQuantizedPartitioner,
)
from executorch.exir import to_edge_transform_and_lower
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, runner
from tests.quantizers import eight_by_four, pt2e
from xnnconfigs.testing import Case, check

attend = F.scaled_dot_product_attention


def test_layers_share_their_mask_work():
    def layers(x, keep):
        for _ in range(3):
            x = attend(x, x, x, keep)
        return x

    check(
        Case(layers, (randn(2, 2, 4, 8), randn(2, 1, 4, 4) > 0), nodes={"Convert": 1, "Softmax": 3})
    )


@pytest.mark.parametrize("shape", [(4, 8), (3, 4, 8), (2, 2, 3, 4, 8)])
def test_any_rank(shape):
    check(Case(lambda x, bias: attend(x, x.sin(), x, bias), (randn(shape), randn(4, 4))))


def test_keys_that_the_data_selects():
    first, *more = ((randn(1, 2, 3, 8), randn(6, 8), torch.arange(6) < n) for n in (3, 0, 6))

    def step(q, rows, keep):
        k = rows[keep][None, None]
        return attend(q, k, k)

    check(Case(step, first, more=more))


def test_dropout_stays_outside_with_its_reason():
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    to_edge_transform_and_lower(
        export(lambda x: attend(x, x, x, dropout_p=0.5), randn(1, 2, 4, 8)),
        partitioner=[partitioner],
    )
    assert any("it has dropout" in node.reason for node in partitioner.report.leftovers)


def block():
    def step(m, x):
        q, k, v = (p(x).view(1, -1, 2, 32).transpose(1, 2) for p in (m.q, m.k, m.v))
        return m.o(attend(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    return Net(step, **{name: nn.Linear(64, 64) for name in "qkvo"}).eval()


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("scheme", ["static", "dynamic", "8da4w"])
def test_between_quantized_linears(scheme, second):
    x = randn(1, 5, 64)
    model = (
        eight_by_four(block())
        if scheme == "8da4w"
        else pt2e(block(), (x,), is_dynamic=scheme == "dynamic")
    )
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    first = [XnnpackDynamicallyQuantizedPartitioner()] * second
    edge = to_edge_transform_and_lower(
        torch.export.export(model, (x,)), partitioner=[*first, partitioner]
    )
    wanted = model(x)
    error = (runner(edge.to_executorch().buffer)(x)[0] - wanted).abs().max()
    assert error < 0.03 * wanted.abs().max()  # A few steps of an 8-bit output.
    assert partitioner.report.fired["tiled_attention"] == 1
    if not (second and scheme == "static"):  # Stock's first partitioner takes those linears too.
        assert (partitioner.report.delegates, partitioner.report.leftovers) == (1, [])


@pytest.mark.parametrize("flow", ["transform_and_lower", "prepared"])
def test_an_encoder_with_dynamic_batch_and_length_is_one_delegate(flow):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=48,
    )
    bert = Net(
        lambda m, i, k: m.bert(i, k)[0],
        bert=transformers.BertModel(config, add_pooling_layer=False),
    )
    first, *more = ((torch.randint(50, s), torch.randint(2, s)) for s in ((2, 5), (4, 16), (1, 2)))
    sizes = {0: Dim("batch", max=4), 1: Dim("length", max=16)}
    check(Case(bert, first, more=more, dynamic=[sizes, sizes]), flow=flow)


@pytest.mark.parametrize(
    ("visible", "products"),
    [
        (lambda columns, rows: columns <= rows, 2),
        (lambda columns, rows: rows + 1 > columns, 2),
        (lambda columns, rows: columns < rows, 3),
        (lambda columns, rows: columns <= rows + -1, 3),
        (lambda columns, rows: columns <= rows + (rows.shape[0] - 2), 3),
    ],
)
def test_rows_are_checked_unless_each_surely_sees_a_key(visible, products):
    def step(x):
        places = torch.arange(x.shape[2])
        return attend(x, x, x, visible(places[None], places[:, None]))

    first, *more = (randn(1, 2, n, 8) for n in (3, 1, 6))
    length, nodes = {2: Dim("length", min=1, max=6)}, {"BatchMatrixMultiply": products}
    check(Case(step, first, more=more, dynamic=length, nodes=nodes))
