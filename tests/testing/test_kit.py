"""The kit must fail what is wrong."""

import pytest
import torch
from torch import randn

import xnnconfigs
from tests.helpers import registry
from xnnconfigs import Cause, lowering
from xnnconfigs.testing import Case, check, tests_for, traps

sine = lowering(torch.ops.aten.tan.default, name="sine")(lambda b, x: b.sin(x))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case(torch.tan, randn(8)), "differs from eager"),
        (Case(torch.tan, randn(8) / 100, extreme=True), "differs from eager"),
        (Case(torch.erf, randn(8)), "stayed outside"),
        (Case(torch.sin, randn(8), nodes={"Cos": 1}), "not 1 Cos"),
        (Case(torch.erf, randn(8), refused=Cause.RANK), "nothing was refused"),
    ],
)
def test_a_false_claim_fails(case, words):
    with pytest.raises(AssertionError, match=words):
        check(case, registry=registry(sine))


def test_a_config_without_cases_fails():
    test = tests_for(sine)
    (parameters,) = test.pytestmark[0].args[1]
    with pytest.raises(AssertionError, match="declares no cases"):
        test(*parameters.values)


def test_the_traps_come_unasked():
    variants = dict(traps.variants(Case(torch.sin, randn(2, 3, 4, 5))))
    assert list(variants) == ["after-convolution", "float16", "data-dependent-batch"]
    assert any(not keep.any() for keep, _ in variants["data-dependent-batch"].more)


def test_a_custom_op_can_be_a_case():
    @torch.library.custom_op("kit::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    config, case = lowering("kit.double.default")(lambda b, x: x + x), Case(double, randn(2, 4))
    assert all(traps.applies(variant) for _, variant in traps.variants(case))
    check(case, registry=registry(config))


def test_a_refusal_counts_also_where_a_built_in_then_takes_the_op():
    @xnnconfigs.lowering(torch.ops.aten.sin.default, name="mine.sin")
    def picky(b, x):
        b.require(x.ndim == 2, "it takes matrices")
        return b.sin(x)

    test = tests_for(picky)
    test(picky, Case(torch.sin, randn(3), refused="it takes matrices"), "")
    with pytest.raises(AssertionError, match="nothing was refused"):
        test(picky, Case(torch.sin, randn(3, 2), refused="it takes matrices"), "")
