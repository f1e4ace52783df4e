import pytest
import torch
from torch import nn, randn

from tests.graphs import Traced, calls_of, spelled
from xnnconfigs.analysis.streams import gain_of, is_zero, streams_of

pytestmark = pytest.mark.unit


ROTATION = torch.linalg.qr(torch.arange(16.0).view(4, 4).sin()).Q
COMMUTING = [
    *("x + x", "x * 3", "x / rows", "-x", "x.reshape(6, 4)", "x[:, 1:]", "torch.cat([x, x])"),
    *("x.mean(1)", "x[at]", "x.index_select(1, at)", "x.masked_fill(rows > 0, 0)"),
    "F.rms_norm(x, (4,))",
]
OTHERS = [
    *("x + 1", "x * x", "rows / x", "x + rows", "x + (x > 0)", "x.relu()", "x.flip(-1)"),
    *("x.masked_fill(rows > 0, 1)", "x.masked_fill(x > 0, 0)", "x[..., at.repeat(2)]"),
    *("x.index_select(2, at.repeat(2))", "x.reshape(2, 4, 3)"),
]


def test_a_stream_passes_exactly_the_ops_that_commute_with_a_rotation():
    function = spelled(f"lambda x, rows, at: [{', '.join(COMMUTING + OTHERS)}]")
    x, *others = randn(2, 3, 4), randn(3, 1), torch.tensor([1, 0])
    traced = Traced(function, x, *others)
    stream = streams_of(traced.graph, traced.editor)[traced.inputs[0]]
    turned, plain = function(x @ ROTATION, *others), function(x, *others)
    for text, node, a, b in zip(COMMUTING + OTHERS, traced.results, turned, plain, strict=True):
        assert (node in stream.tensors) == (text in COMMUTING), text
        if text in COMMUTING:
            torch.testing.assert_close(a, b @ ROTATION, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", ["h.square().mean(-1, True).sqrt()", "h.norm(dim=-1)[:, None]"])
def test_a_residual_block_is_one_stream_and_a_mask_at_its_end_stays_out(length):
    def function(m, x, mask):
        h = x + m.first(x)
        return h + m.second(h / eval(length) * m.gain) + mask

    parts = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4), "gain": randn(4)}
    traced = Traced(function, randn(3, 4), randn(3, 4), **parts)
    x, mask = traced.inputs
    stream = streams_of(traced.graph, traced.editor)[x]
    assert stream.sources == [x, *calls_of(traced.graph, "linear")]
    assert (stream.norms, stream.channels) == (1, 4) and mask not in stream.tensors
    (scaled,) = calls_of(traced.graph, "mul")
    assert gain_of(traced.editor, scaled)[1].equal(parts["gain"])
    assert is_zero(traced.editor, traced.add(lambda x, _: torch.zeros_like(x)))
