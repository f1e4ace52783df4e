import pytest
import torch
from torch import randn

from tests.graphs import Traced, spelled
from xnnconfigs.analysis import quantized

pytestmark = pytest.mark.unit


decomposed, affine = torch.ops.quantized_decomposed, torch.ops.torchao
FORMS = [
    "decomposed.dequantize_per_tensor(m.codes, 0.5, 3, -128, 127, torch.int8)",
    "decomposed.dequantize_per_channel(m.codes, m.channels, None, 0, -128, 127, torch.int8)",
    "affine.dequantize_affine(m.nibbles, [1, 4], m.scales, None, torch.int8, -8, 7)",
    "(m.unsigned.float() - 8) * m.rows",
    "(m.codes * m.rows).t()",
    "(m.codes.float() * m.rows).reshape(2, 2, 8)[1]",
    "(m.bytes.float() * 0.25).reshape(8, 4)",
]


def traced(*texts):
    parts = {
        "codes": torch.randint(-128, 128, (4, 8), dtype=torch.int8),
        "nibbles": torch.randint(-8, 8, (4, 8), dtype=torch.int8),
        "unsigned": torch.arange(32, dtype=torch.uint8).view(4, 8) % 16,
        "bytes": torch.randint(256, (4, 8), dtype=torch.uint8),
        "scales": randn(4, 2),
        "rows": torch.tensor([[0.5], [-2], [0], [1]]),
        "channels": torch.rand(4),
    }
    return Traced(spelled(f"lambda m, x: [{', '.join(texts)}]", **globals()), randn(4, 8), **parts)


def test_each_form_keeps_its_values_in_each_layout():
    graph = traced(*FORMS)
    found = [quantized.stored(graph.editor, node) for node in graph.results]
    assert [each.bits for each in found] == [8, 8, 4, 4, 8, 8, 8]
    for node, weight in zip(graph.results, found, strict=True):
        rows = weight.per_channel()
        assert rows.scales.min() > 0 and len(rows.scales) == len(rows.integers)
        for each in (weight, rows):
            torch.testing.assert_close(each.dequantized(), graph.value(node))
    assert found[2].per_channel().group_size == 4


def test_what_is_no_stored_weight():
    texts = ["m.codes * x", "m.codes.long()", "m.scales * 2", "m.codes.float() * math.inf"]
    graph = traced(*texts, "m.codes.float() * 2 - 1", "m.codes.float().exp()")
    assert [quantized.stored(graph.editor, node) for node in graph.results] == [None] * 6


def rounded(x, least=-128, factor=None):
    scales, zeros = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    codes = decomposed.quantize_per_token(x, scales, zeros, least, 127, torch.int8)
    scales = scales * factor if factor else scales
    return decomposed.dequantize_per_token(codes, scales, zeros, least, 127, torch.int8, x.dtype)


def test_only_a_plain_round_trip_is_seen_through():
    graph = traced("rounded(x)", "rounded(x, least=-8)", "rounded(x, factor=2)", "x.exp()")
    assert list(map(quantized.before_rounding, graph.results)) == [graph.inputs[0], *[None] * 3]
