import os
import subprocess
import sys

import pytest

SCRIPT = """
import hashlib, sys, torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

def digest(partitioner):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Conv1d(5, 5, 1), layer, torch.nn.SiLU()).eval()
    program = torch.export.export(model, (torch.randn(2, 5, 8),))
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    return hashlib.sha256(edge.to_executorch().buffer).hexdigest()

def ours():
    import xnnconfigs
    registry = xnnconfigs.Registry(autoload=True)
    return digest(xnnconfigs.ExtendedXnnpackPartitioner(registry=registry))

results = {n: ours() if n == "ours" else digest(XnnpackPartitioner()) for n in sys.argv[1:]}
print(results["stock"], results["ours"])
"""


def digests(seed, *order):
    environment = os.environ | {"PYTHONHASHSEED": seed}
    command = [sys.executable, "-c", SCRIPT, *order]
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.slow
def test_stocks_bytes_are_the_same_after_us_and_ours_are_the_same_each_run():
    stock, ours = digests("1", "stock", "ours")
    assert digests("2", "ours", "stock") == [stock, ours]
    assert stock != ours
