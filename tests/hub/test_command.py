import json
import sys

import pytest
import torch
import transformers
from transformers.exporters import DynamoConfig, DynamoExporter

import xnnconfigs
from tests.helpers import runner
from tests.hub import models
from xnnconfigs import hub


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    models.bert().save_pretrained(tmp_path / "my modèl")
    models.tokenizer().save_pretrained(tmp_path / "my modèl")
    return tmp_path / "my modèl"


def test_it_describes_the_file_and_says_how_to_run_it(cli, folder, tmp_path):
    (tmp_path / "tokenizer.json").write_text("another model's")
    code, out, progress = cli("export", folder, "-o", tmp_path / "a.pte", "--quantize", "int8")
    assert code == 0 and "checking against eager" in progress
    assert all(words in out for words in ("file: ", "planned memory: ", "1 delegate", "cosine"))
    assert (tmp_path / "tokenizer.json").read_text() == "another model's"
    assert "peak memory" in out
    exec("\n".join(line[4:] for line in out.partition("To run it:")[2].splitlines()), names := {})
    (wanted,) = transformers.pipeline("text-classification", str(folder))("What a fine day.")
    assert names["answer"] == [wanted | {"score": pytest.approx(wanted["score"], abs=0.02)}]


def with_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return [folder]


def with_own_code(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return with_config(folder, model_type="mine", auto_map={"AutoConfig": "mine.Config"})


def without_weights(folder):
    (folder / "model.safetensors").write_bytes(b"cut")
    return [folder]


def empty(folder):
    (folder / "empty").mkdir()
    return folder / "empty"


SLIPS = {
    "is no folder": lambda folder: [folder / "missing"],
    "holds no config.json": lambda folder: [empty(folder)],
    "is a file": lambda folder: [folder / "config.json"],
    "cannot load": without_weights,
    "none of the tasks": lambda folder: with_config(
        folder, architectures=["BertForNextSentencePrediction"]
    ),
    "Did you mean 'fill-mask'": lambda folder: [folder, "--task", "fillmask"],
    "--trust-remote-code": with_own_code,
    "knows 512 positions": lambda folder: [folder, "--capacity", "513"],
    "at least 1": lambda folder: [folder, "--batch", "0"],
    "--chunk does not apply": lambda folder: [folder, "--chunk", "4"],
    "not from there": lambda folder: [folder, "--revision", "v2"],
    "Did you mean 'classifier'": lambda folder: [
        folder,
        "--quantize",
        "int8",
        "--keep-float",
        "clasifier",
    ],
    "int3": lambda folder: [folder, "--quantize", "int3"],
}


@pytest.mark.parametrize("words", SLIPS)
def test_a_slip_gets_one_line_and_loses_nothing(cli, folder, tmp_path, words):
    (output := tmp_path / "a.pte").write_text("earlier")
    code, out, err = cli("export", *SLIPS[words](folder), "-o", output)
    (line,) = (line for line in err.splitlines() if line.startswith("xnnconfigs:"))
    assert (code, out) == (2, "") and words in line and "rewriting" not in err
    assert output.read_text() == "earlier" and not (folder / "ran").exists()


def test_a_missing_extra_is_named(cli, folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "xnnconfigs.hub.run", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    code, _, err = cli("export", folder, "-o", folder / "a.pte")
    assert code == 3 and 'pip install "xnnconfigs[hub]"' in err


def test_a_failed_export_says_why_and_leaves_the_model_as_it_was():
    model = models.bert().train()
    model.classifier.register_forward_hook(lambda module, args, x: x if x.sum() > 0 else -x)
    with pytest.raises(
        Exception, match=r"cannot export a BertFor.*line \d+\) branches on a tensor"
    ):
        hub.export(model)
    assert model.training


def test_the_program_of_transformers_own_exporter_lowers():
    model, inputs = models.bert().eval(), {"input_ids": torch.randint(300, (1, 9))}
    program, _ = DynamoExporter().export_program(model, inputs, DynamoConfig())
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner()
    run = runner(xnnconfigs.lower(program, partitioner).buffer)
    torch.testing.assert_close(run(inputs["input_ids"])[0], model(**inputs).logits)
    assert partitioner.report.fired["attention"]
