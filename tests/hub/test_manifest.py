"""A file describes itself, and the commands run, time and recheck it by that description."""

import io
import json
import os
import shutil

import pytest
import torch
import transformers
from PIL import Image

from tests.hub import models
from xnnconfigs import Registry, hub
from xnnconfigs.errors import InputError

LABELS = {0: "calm", 1: "angry\x1b[31m"}


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three models' files share it, and so do the names of their tokenizers' files."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("shared"), models.tokenizer()
    save(folder / "other", models.bert(id2label=LABELS), tokenizer)
    save(folder / "bert", models.bert(id2label=LABELS), tokenizer)
    save(folder / "vit", models.vit(), transformers.ViTImageProcessor(size=16))
    tokenizer.chat_template = "{% for m in messages %}Q{{ m.content }}{% endfor %}A"
    save(folder / "llama", models.llama(), tokenizer)
    registry = Registry(autoload=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "symlink")  # As on Windows.
        hub.export(
            folder / "vit", folder / "vit.pte", weights=folder / "vit.ptd", registry=registry
        )
    manager = hub.export(
        folder / "bert", folder / "bert.pte", quantize="int8", capacity=32, registry=registry
    )
    assert manager.buffer == (folder / "bert.pte").read_bytes()
    hub.export(folder / "llama", folder / "llama.pte", capacity=64, registry=registry)
    Image.radial_gradient("L").save(folder / "a picture.PNG")
    return folder


def test_the_manifest_is_in_the_file_and_beside_it_and_holds_no_path(folder):
    (text,) = hub.load(folder / "bert.pte").run("get_manifest")
    manifest = json.loads(text)
    assert manifest == json.loads((folder / "bert.manifest.json").read_text())
    assert manifest["methods"]["forward"]["inputs"][0] == {
        "name": "input_ids",
        "dtype": "int64",
        "shape": [1, {"min": 1, "max": 32}],
    }
    assert manifest["labels"] == list(LABELS.values()) and manifest["checkpoint"] == "bert"
    assert manifest["options"] == {"capacity": 32, "quantize": "int8"}
    assert 0 < manifest["loss"]["loss"] < manifest["loss"]["max_loss"]
    assert str(folder).encode() not in (folder / "bert.pte").read_bytes()


def test_equal_arguments_give_equal_bytes_from_any_place(folder, tmp_path):
    hub.export(
        shutil.copytree(folder / "bert", tmp_path / "bert"),
        tmp_path / "b.pte",
        quantize="int8",
        capacity=32,
    )
    assert (tmp_path / "b.pte").read_bytes() == (folder / "bert.pte").read_bytes()


def test_inspect_starts_with_the_summary(cli, folder):
    code, out, _ = cli("inspect", folder / "bert.pte")
    assert code == 0 and out.startswith("task: text-classification") and "\x1b" not in out
    assert (
        "forward(input_ids: int64[1, 1..32], attention_mask" in out and "FullyConnected" not in out
    )
    assert "FullyConnected" in cli("inspect", folder / "bert.pte", "--nodes")[1]


def test_a_file_says_what_it_lacks(folder, tmp_path):
    shutil.copy(folder / "vit.pte", tmp_path)
    with pytest.raises(InputError, match=r"vit\.ptd is missing"):
        hub.load(tmp_path / "vit.pte")
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        hub.load(tmp_path / "vit.pte", weights=folder / "vit.ptd")(folder / "a picture.PNG")


def test_run_takes_a_picture_or_a_text(cli, folder):
    code, out, _ = cli("run", folder / "vit.pte", folder / "a picture.PNG", "--json")
    wanted = transformers.pipeline("image-classification", str(folder / "vit"))(
        str(folder / "a picture.PNG")
    )
    assert code == 0 and json.loads(out)["result"] == [
        x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in wanted
    ]
    code, out, _ = cli("run", folder / "bert.pte", "some words", "--top-k", 2)
    assert code == 0 and "label: calm" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bert.pte"], "do not suit"),
        (["bert.pte", "a", "--temperature", "1"], "--temperature does not apply"),
        (["bert.pte", "a picture.PNG"], "takes no image"),
        (["bert.pte", "a" * 40], "at most 32"),
        (["vit.pte", "lost.png"], "cannot read lost.png"),
        (["vit.ptd"], "not an ExecuTorch .pte"),
    ],
)
def test_run_answers_a_slip_in_one_line(cli, folder, monkeypatch, arguments, words):
    monkeypatch.chdir(folder)
    code, out, err = cli("run", *arguments)
    assert (code, out) == (2, "") and words in err


def test_a_chat_remembers_its_turns(cli, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n/new\none\n"))
    code, out, _ = cli("run", folder / "llama.pte", "--max-new-tokens", 4)
    first, second, again = out.splitlines()
    chat = [
        {"role": role, "content": x}
        for role, x in [("user", "one"), ("assistant", first), ("user", "two")]
    ]
    assert (
        code == 0
        and first == again
        and second == hub.load(folder / "llama.pte")(chat, max_new_tokens=4)
    )


def test_verify_tells_the_checkpoint_from_another(cli, folder):
    assert cli("verify", folder / "bert.pte")[0] == 0
    assert cli("verify", folder / "bert.pte", "--model", folder / "other")[0] == 1
    assert cli("verify", folder / "vit.pte", "--data", folder / "a picture.PNG")[0] == 0
    code, _, err = cli("verify", folder / "bert.pte", "--quantize", "int4")
    assert code == 2 and "--quantize is for a .pt2" in err


def test_verify_shows_both_answers_to_the_users_prompts(cli, folder, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt\n1,Why is it so?\n2,And why not else?\n")
    code, out, _ = cli("verify", folder / "llama.pte", "--data", tmp_path / "a.csv", "--json")
    answers = json.loads(out)["answers"]
    assert code == 0 and [each["prompt"] for each in answers] == [
        "Why is it so?",
        "And why not else?",
    ]
    assert all(each["file"] == each["float_model"] != "" for each in answers)


def test_bench_feeds_a_language_model_real_text(cli, folder):
    code, out, err = cli("bench", folder / "llama.pte", folder / "vit.pte", "--json", "--rounds", 1)
    assert code == 0, err
    chat, classifier = json.loads(out)["files"]
    assert chat["inputs"] == "real text" and chat["decode_tokens_per_second"] > 0
    assert classifier["decode_tokens_per_second"] is None and classifier["methods"] == ["forward"]
