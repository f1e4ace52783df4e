import pytest
import torch
from torch import randn

from tests.graphs import Traced
from xnnconfigs.analysis.integer_matmul import integer_matmul_of

pytestmark = pytest.mark.unit


WEIGHT = torch.randint(-127, 128, (8, 4), dtype=torch.int8)


def plain(m, codes):
    return torch._int_mm(codes, m.weight)


def shifted(m, codes, shift=128, excess=128):
    unsigned = (codes.to(torch.int32) + shift).to(torch.uint8)
    return torch._int_mm(unsigned, m.weight) - m.weight.sum(0, True, dtype=torch.int32) * excess


def found(multiply, mapping="SYMMETRIC", scale_by=lambda scales: scales):
    def function(m, x):
        ops = torch.ops.torchao
        scales, zeros = ops.choose_qparams_affine(x, mapping, [1, 8], torch.int8, -127, 127)
        codes = ops.quantize_affine(x, [1, 8], scales, zeros, torch.int8, -127, 127)
        return multiply(m, codes).float() * scale_by(scales).reshape(-1, 1)

    traced = Traced(function, randn(3, 8), weight=WEIGHT)
    return integer_matmul_of(traced.editor, traced.results[0])


@pytest.mark.parametrize("multiply", [plain, shifted])
def test_both_spellings_give_the_weight(multiply):
    assert found(multiply).weight.dequantized().equal(WEIGHT.t().float())


def test_near_misses():
    assert not found(plain, "ASYMMETRIC")
    assert not found(plain, scale_by=lambda scales: scales * 2)
    assert not found(lambda m, codes: shifted(m, codes, shift=127))
    assert not found(lambda m, codes: shifted(m, codes, excess=127))
