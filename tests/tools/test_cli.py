import json
import subprocess
import sys
import zipfile

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn, randn

from tests.helpers import Net, export, runner

HOSTILE = "<img src=x onerror=alert(1)>\x1b[31m[bold]"


@pytest.fixture
def program():
    return export(Net(lambda m, x: m.a(x).cumsum(0).relu(), a=nn.Linear(64, 64)), randn(32, 64))


@pytest.fixture
def model(tmp_path, program):
    torch.export.save(program, tmp_path / "my modèl.pt2")
    return tmp_path / "my modèl.pt2"


def repacked(model, change):
    """The archive with each JSON text changed."""
    path = model.with_name("changed.pt2")
    with zipfile.ZipFile(model) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, change(data.decode()) if name.endswith(".json") else data)
    return path


def test_lower_and_inspect(cli, model, program):
    code, _, progress = cli("lower", model)
    output, x = model.with_suffix(".pte"), randn(32, 64)
    assert code == 0 and "partitioning" in progress
    torch.testing.assert_close(runner(output.read_bytes())(x)[0], program.module()(x))
    assert "= FullyConnected(%0, const fp32[64, 64]" in cli("inspect", output, "--nodes")[1]
    output.write_bytes(
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        .to_executorch()
        .buffer
    )
    assert "Clamp" in cli("inspect", output, "--nodes")[1]
    output.write_bytes(output.read_bytes()[:600])
    assert cli("inspect", output)[0] == 2


BAD = {
    "No such file": lambda model, path: None,
    "is empty": lambda model, path: path.write_bytes(b""),
    "truncated": lambda model, path: path.write_bytes(model.read_bytes()[:2000]),
    "is not a .pt2": lambda model, path: path.write_text("some words"),
    "is an ExecuTorch .pte": lambda model, path: path.write_bytes(b"\0\0\0\0ET12" + bytes(99)),
    "checkpoint": lambda model, path: torch.save({"weight": randn(2)}, path),
    "directory": lambda model, path: path.mkdir(),
    "custom op nobody.cumsum": lambda model, path: repacked(
        model, lambda s: s.replace("aten.cumsum", "nobody.cumsum")
    ).rename(path),
    "saved by torch 9": lambda model, path: repacked(
        model,
        lambda s: s.replace('"torch_version": "2', '"torch_version": "9').replace(
            '"major": ', '"major": 9'
        ),
    ).rename(path),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_gets_one_line_and_damages_nothing(cli, model, words):
    bad, output = model.with_name("bad.pt2"), model.with_name("old.pte")
    BAD[words](model, bad)
    output.write_text("old")
    code, out, err = cli("lower", bad, "-o", output)
    assert (code, out, output.read_text()) == (2, "", "old")
    assert words in err and len(err.splitlines()) == 1


def test_bad_arguments(cli, model):
    for words, *arguments in [
        ("Did you mean 'attention'", "--disable", "atention"),
        ("it is the input", "-o", model),
        ("folder is missing", "-o", model.parent / "no" / "x.pte"),
        ("--size-bound takes", "--size-bound", "many"),
        ("cannot import", "--import", "no_such_module"),
    ]:
        code, _, err = cli("lower", model, *arguments)
        assert code == 2 and words in err


def test_a_failed_lowering_leaves_the_old_output(cli, model):
    model.with_suffix(".pte").write_text("old")
    assert cli("lower", model, "--strict", "cumsum")[0] == 1
    assert model.with_suffix(".pte").read_text() == "old"


def test_explain_as_json_with_a_profile(cli, model):
    code, out, _ = cli("explain", model, "--json", "--both", "--profile")
    document = json.loads(out)
    assert (code, document["format_version"]) == (0, 1)
    assert [report["partitioner"] for report in document["reports"]] == ["xnnconfigs", "stock"]
    for report in document["reports"]:
        (stretches,) = report["methods"]
        assert report["costs"] == "measured"
        assert [stretch["delegated"] for stretch in stretches] == [True, False, True]
        assert all(stretch["cost_us"] > 0 for stretch in stretches)
        assert stretches[1]["leftovers"][0]["cause"] == "no-config"


def test_names_from_the_model_stay_text(cli, model):
    def rename(text):
        return text.replace("samples.py", json.dumps(HOSTILE)[1:-1])

    page = model.with_suffix(".html")
    _, out, _ = cli("explain", repacked(model, rename), "--html", page)
    assert "<img src=x onerror=alert(1)>\\x1b[31m[bold]" in out
    assert "&lt;img" in page.read_text()
    assert not any(
        text in page.read_text() for text in ("<img", "<script", "http:", "https:", "\x1b")
    )


def test_verify(cli, model, program):
    given = model.with_name("inputs.pt")
    torch.save((randn(32, 64),), given)
    code, out, _ = cli("verify", model, "--inputs", given)
    assert code == 0 and out.count("ok ") == 2
    torch.save((randn(32, 64), 1), given)
    assert cli("verify", model, "--inputs", given)[0] == 2
    program.example_inputs = None
    torch.export.save(program, model)
    code, _, err = cli("verify", model)
    assert code == 2 and "no example inputs" in err


def test_plugins(cli):
    assert "attention" in cli("plugins")[1]
    listed = json.loads(cli("plugins", "--json")[1])["plugins"]
    assert [plugin["distribution"] for plugin in listed] == ["xnnconfigs", "executorch"]


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "xnnconfigs", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "explain" in done.stdout
    assert "torch" not in done.stderr


def test_our_warnings_are_shown(cli, tmp_path):
    program = export(torch.sin, randn(4))
    program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    code, _, err = cli("lower", tmp_path / "model.pt2")
    assert code == 0 and "xnnconfigs: warning: Could not check the file" in err
