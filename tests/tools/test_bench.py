import json

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch.export import Dim

import xnnconfigs


class Scores(torch.nn.Module):
    """At 2,048 rows its scores take 67 MB inside the delegate, and no planned memory."""

    def forward(self, rows):
        return {"mixed": (rows @ rows.mT).tanh() @ rows}


def program():
    return torch.export.export(
        Scores(), (torch.randn(4, 9, 4),), dynamic_shapes=[{1: Dim("n", min=3, max=2048)}]
    )


def test_lower_records_names_and_limits_without_a_method(cli, tmp_path):
    manager = xnnconfigs.lower(program())
    manager.save(str(tmp_path / "a.pte"))
    assert [plan.name for plan in manager.executorch_program.execution_plan] == ["forward"]
    first = cli("inspect", tmp_path / "a.pte")[1].splitlines()[0]
    assert first == "method forward(rows: float32[4, 3..2048, 4]) -> mixed: float32[4, 3..2048, 4]"


def test_bench_sees_the_workspace_of_our_file_and_of_stocks(cli, tmp_path):
    paths = tmp_path / "ours.pte", tmp_path / "stock.pte"
    xnnconfigs.lower(program()).save(str(paths[0]))
    to_edge_transform_and_lower(program(), partitioner=[XnnpackPartitioner()]).to_executorch().save(
        str(paths[1])
    )
    code, out, err = cli(
        "bench", *paths, "--rounds", 1, "--threads", 1, "--max-memory", "40MB", "--json"
    )
    assert code == 1 and "ours.pte peaks at" in err
    assert all(60e6 < each["peak_bytes"] < 300e6 for each in json.loads(out)["files"])
    torch.save({"rows": torch.randn(4, 8, 4)}, tmp_path / "small.pt")
    small = "--inputs", tmp_path / "small.pt", "--max-memory", "40MB"
    code, out, _ = cli("bench", paths[0], "--rounds", 1, *small, "--cpu", "neon")
    assert code == 0 and "Arm instructions per call" in out


def test_bench_names_what_is_wrong(cli, tmp_path):
    xnnconfigs.lower(program()).save(str(tmp_path / "a.pte"))
    torch.save((torch.randn(4, 2, 4),), tmp_path / "short.pt")
    slips = {"--method": ("forwad", "Did you mean"), "--max-memory": ("much", "--max-memory takes")}
    for option, (value, words) in (
        slips | {"--inputs": (tmp_path / "short.pt", "at least 3")}
    ).items():
        code, out, err = cli("bench", tmp_path / "a.pte", option, value)
        assert (code, out) == (2, "") and words in err
