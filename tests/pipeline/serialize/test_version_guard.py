"""Runtimes before 1.6 would give wrong numbers, so a file at risk must not load there."""

import pytest
import torch

import xnnconfigs
from tests.helpers import runner
from xnnconfigs.compat.names import deserialize_pte_binary
from xnnconfigs.runtime import pte


@pytest.mark.parametrize(
    ("model", "is_at_risk"), [(torch.nn.LayerNorm(8), True), (torch.nn.Linear(8, 8), False)]
)
def test_unpacked_constants_come_with_a_node_that_old_runtimes_lack(model, is_at_risk):
    x = torch.randn(3, 8)
    data = xnnconfigs.lower(torch.export.export(model, (x,))).buffer
    (blob,) = deserialize_pte_binary(data).program.backend_delegate_data
    kinds = list(map(pte.kind_of, pte.flatbuffer_to_json(blob.data)["xnodes"]))
    assert ("ApproxGelu" in kinds) == is_at_risk
    assert "ApproxGelu" not in map(pte.kind_of, pte.delegates(data)[0].graph["xnodes"])
    torch.testing.assert_close(runner(data)(x)[0], model(x))
