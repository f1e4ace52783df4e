"""What earlier releases wrote is still read, and their JSON keeps each key.

released/ holds their output for `program` below, and that of `export` for `models.bert()`.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.hub import models

RELEASED = Path(__file__).with_name("released")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)

    def forward(self, x):
        return F.scaled_dot_product_attention(self.project(x), x, x).cumsum(1)


def program():
    return torch.export.export(Model(), (torch.zeros(1, 4, 8),))


def key_paths(value, above=()):
    """Each key of a document with the keys above it. The keys of a table are data."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, above)}
    is_table = above[-1:] in [("ops",), ("fired",)] or above == ("reports", "plugins")
    if is_table or not isinstance(value, dict):
        return {above}
    return {path for key, item in value.items() for path in key_paths(item, (*above, key))}


def test_inspect_reads_its_file(cli):
    code, out, _ = cli("inspect", RELEASED / "model.pte", "--nodes")
    assert code == 0
    assert all(node in out for node in ("FullyConnected", "BatchMatrixMultiply", "Softmax"))


@pytest.mark.parametrize("command", ["explain", "plugins", "verify", "inspect", "export"])
def test_the_json_keeps_each_key(command, cli, tmp_path):
    torch.export.save(program(), tmp_path / "model.pt2")
    models.bert().save_pretrained(tmp_path / "bert")
    arguments = {
        "explain": [tmp_path / "model.pt2"],
        "verify": [tmp_path / "model.pt2", "--quantize", "int8"],
        "inspect": [RELEASED / "model.pte"],
        "export": [tmp_path / "bert", "-o", tmp_path / "bert.pte", "--quantize", "int8"],
    }
    old = json.loads((RELEASED / f"{command}.json").read_text())
    new = json.loads(cli(command, *arguments.get(command, ()), "--json")[1])
    assert new["format_version"] == old["format_version"]
    assert key_paths(old) <= key_paths(new)
