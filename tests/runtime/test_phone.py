"""What is right from bytes, and wrong from a file with the weight cache on, or on Arm."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, registry
from tests.quantizers import eight_by_four, pt2e
from xnnconfigs.errors import LoweringWarning
from xnnconfigs.runtime import arm, toolchain
from xnnconfigs.runtime.calls import Call
from xnnconfigs.testing import Case, check
from xnnconfigs.testing.comparing import results_on

needs_qemu = pytest.mark.skipif(
    not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-g++"),
    reason="needs qemu-user and g++-aarch64-linux-gnu",
)


def test_a_weight_that_is_also_an_operand_is_kept_and_stored_once():
    net = Net(lambda m, x: m.a(x).tanh() * m.a.weight + m.a.bias, a=nn.Linear(128, 128))
    assert len(check(Case(net, randn(128, 128))).buffer) < 1.1 * 128 * 128 * 4


def test_equal_bytes_in_another_form_get_their_own_packing():
    def step(m, x):
        square = x.view(1, 4, 4, 4)
        filters = [F.conv2d(square, m.ones), F.conv_transpose2d(square, m.ones, stride=2)]
        return F.linear(x.view(4, 16), m.w), F.linear(x.view(8, 8), m.turned), filters

    w = randn(8, 16)
    net = Net(step, w=w, turned=w.view(16, 8).clone(), ones=torch.ones(4, 4, 2, 2))
    check(Case(net, randn(64)))


@pytest.mark.parametrize("scheme", ["8da4w", "static"])
def test_equal_codes_keep_their_own_scales(scheme):
    a, b, x = nn.Linear(64, 8, bias=False), nn.Linear(64, 8, bias=False), randn(3, 64)
    b.weight.data = a.weight.data * 2
    net = Net(lambda m, x: (m.a(x), m.b(x)), a=a, b=b)
    model = eight_by_four(net) if scheme == "8da4w" else pt2e(net, (x,))
    buffer = xnnconfigs.lower(torch.export.export(model, (x,))).buffer
    (result,) = results_on("host", buffer, [Call([x])])
    for got, wanted in zip(result.outputs, model(x), strict=True):
        assert (got - wanted).abs().max() < 0.03 * wanted.abs().max()


def test_a_native_crash_fails_one_case_alone():
    @xnnconfigs.lowering(torch.ops.aten.tan.default, name="reckless")
    def reckless(b, x):
        """XNNPACK crashes on a copy that is both operands of one node."""
        copy = b._layout.node("Copy", [x.tensor], x.shape)
        return b._value(b._layout.node("Add", [copy, copy], x.shape))

    with pytest.raises(RuntimeError, match="crashed with SIG"):
        check(Case(torch.tan, randn(4)), cpu="host", registry=registry(reckless))
    check(Case(torch.sin, randn(4)), cpu="host")


@needs_qemu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_weights_load_where_there_is_no_16_bit_arithmetic(dtype):
    layers = nn.Sequential(nn.Conv1d(4, 4, 3), nn.LayerNorm(64), nn.Linear(64, 64), nn.PReLU(4))
    check(Case(layers.to(dtype), randn(2, 4, 66).to(dtype)), cpu="neon,host")


@needs_qemu
def test_numbers_and_errors_cross_to_arm_and_back():
    program = export(lambda x, n, flag: (x.sin() * n, x.shape[0], x > 0), randn(4), 3, True)
    buffer, x = xnnconfigs.lower(program).buffer, randn(4)
    calls = [Call([randn(9), 3, True]), Call([x, 3, True])]
    refused, result = arm.run(buffer, calls, "i8mm")
    assert "resize" in refused.error and not refused.crashed
    torch.testing.assert_close(result.outputs, [x.sin() * 3, 4, x > 0])


@needs_qemu
def test_verify_on_arm():
    assert xnnconfigs.verify(export(nn.Linear(4, 4), randn(2, 4)), cpu="dotprod")


def test_a_missing_emulator_or_unknown_cpu_gets_one_line(monkeypatch):
    program = export(torch.sin, randn(4))
    with pytest.raises(ValueError, match="Did you mean 'dotprod'"):
        xnnconfigs.verify(program, cpu="dotprd")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match=r"^[^\n]*install qemu-user g\+\+-aarch64-linux-gnu$"):
        toolchain.qemu()


@needs_qemu
def test_an_emulator_that_is_too_old_for_sme_gets_a_warning(monkeypatch, tmp_path):
    old = tmp_path / "qemu"
    old.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo "qemu version 7.2.0"\nexec qemu-aarch64 "$@"'
    )
    old.chmod(0o755)
    monkeypatch.setenv("XNNCONFIGS_QEMU", str(old))
    with pytest.warns(LoweringWarning, match="qemu 7 has no SME2"):
        assert xnnconfigs.verify(export(torch.sin, randn(4)), cpu="sme")
