import json
from dataclasses import replace

import pytest
import torch

from xnnconfigs.errors import InputError
from xnnconfigs.runtime.manifest import Manifest
from xnnconfigs.runtime.signature import Argument, Signature, SizeRange

pytestmark = pytest.mark.unit
IDS = Argument("input_ids", "int64", [1, SizeRange(2, 8)])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            torch.zeros(1, 9).long(),
            "Axis 1 of input_ids has the size 9, and the file takes at most 8",
        ),
        (torch.zeros(1, 1).long(), "at least 2"),
        (torch.zeros(2, 4).long(), "Axis 0 .* at most 1"),
        (torch.zeros(1, 4), r"int64\[1, 2..8\], not float32\[1, 4\]"),
        ([1, 2], "not a list"),
    ],
)
def test_an_input_beyond_its_limits_is_named(given, words):
    IDS.check(torch.zeros(1, 8).long())
    with pytest.raises(InputError, match=words):
        IDS.check(given)


def test_a_manifest_keeps_its_length_and_is_read_back():
    methods = {
        "forward": Signature([IDS, Argument("count", "int", None)], [Argument("y", "bool", [])])
    }
    plain = Manifest("a task", labels=["é", '"'], methods=methods)
    measured = replace(plain, loss={"loss": 0.0123, "measured_on": "your text"})
    assert len(plain.to_json()) == len(measured.to_json().encode())
    assert Manifest.from_json(measured.to_json()) == measured
    assert Manifest.from_json(json.dumps(plain.to_dict() | {"a later key": 1})) == plain
    assert Manifest.from_json("[1]") is Manifest.from_json("another tool's") is None
    with pytest.raises(InputError, match="Upgrade"):
        Manifest.from_json('{"format_version": 2, "task": ""}')
