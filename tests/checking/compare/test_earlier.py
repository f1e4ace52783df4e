"""`verify` of a file that was written earlier."""

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export

# Each is right with a sign of 1, and wrong with -1.
PROGRAMS = {
    "another size": lambda m, x, sign: m.a(x) / (x.shape[0] if sign > 0 else 8),
    "huge outputs": lambda m, x, sign: (m.a(x).abs() + 1) * 1e10 * sign,
    "tiny outputs": lambda m, x, sign: m.a(x) * 1e-32 * sign,
    "indices": lambda m, x, sign: (m.a(x) * sign).argmax(-1),
    "top values": lambda m, x, sign: m.a(x).topk(3, largest=sign > 0).values,
    "picked rows": lambda m, x, sign: m.a(x).gather(1, (m.a(x) * sign).topk(9).indices),
    "a threshold": lambda m, x, sign: (y := m.a(x))[y * sign > 0.1],
    "a written input": lambda m, x, sign: (m.a(x), x.mul_(2 * sign))[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_quantized_file_is_told_from_a_wrong_one(name, tmp_path):
    layer, rows = nn.Linear(64, 64), ({0: Dim("rows", min=2, max=32)},)
    right, wrong = (
        export(
            Net(lambda m, x, s=sign: PROGRAMS[name](m, x, s), a=layer), randn(8, 64), dynamic=rows
        )
        for sign in (1, -1)
    )
    xnnconfigs.lower(right, quantize="int8").save(str(tmp_path / "m.pte"))
    checks = xnnconfigs.verify(right, pte=tmp_path / "m.pte").checks
    assert checks and all(check.status == "ok" for check in checks)
    assert xnnconfigs.verify(wrong, pte=tmp_path / "m.pte").outcome == "failed"


def test_what_follows_a_draw_is_compared(tmp_path):
    right, wrong = (
        export(lambda x, f=f: f(x) + torch.randn_like(x) / 100, randn(4, 8))
        for f in (torch.sin, torch.cos)
    )
    xnnconfigs.lower(right).save(str(tmp_path / "m.pte"))
    assert xnnconfigs.verify(right, pte=tmp_path / "m.pte")
    assert not xnnconfigs.verify(wrong, pte=tmp_path / "m.pte")


def test_a_model_that_ranks_twice_is_not_refused():
    def detector(m, x):
        y = m.encoder(x)
        queries = m.decoder(y[m.rank(y)[:, 0].topk(200).indices])
        return queries, queries.flatten().topk(10).values

    layers = {"encoder": nn.Linear(64, 64), "rank": nn.Linear(64, 1), "decoder": nn.Linear(64, 64)}
    assert xnnconfigs.verify(export(Net(detector, **layers), randn(300, 64)), quantize="int8")
