"""One use of each declared dependency. .ci/run repeats these with the lowest versions allowed."""

import json

import pytest
import torch
from torch import nn, randn
from torch.export import Dim


@pytest.mark.parametrize("command", ["export", "lower", "explain", "verify", "inspect", "plugins"])
def test_each_command_has_its_help(cli, command):
    code, out, _ = cli(command, "--help")
    assert code == 0 and "--help" in out


def test_a_dynamic_model_is_quantized_checked_and_inspected(cli, tmp_path):
    model, sizes = nn.Sequential(nn.Linear(64, 64), nn.GELU()), [{0: Dim("rows", max=9)}]
    saved, lowered = tmp_path / "model.pt2", tmp_path / "model.pte"
    torch.export.save(torch.export.export(model, (randn(3, 64),), dynamic_shapes=sizes), saved)
    assert cli("lower", saved, "-o", lowered, "--quantize", "int8")[0] == 0
    code, out, _ = cli("inspect", lowered, "--json")
    assert code == 0 and json.loads(out) and lowered.stat().st_size < 64 * 64 * 4
