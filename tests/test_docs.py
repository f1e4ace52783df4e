import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import xnnconfigs
from docs import generate
from tests.quantization.test_plan import error_of, lowered, samples, with_outliers
from xnnconfigs.testing import tests_for

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_generated_page_is_current(page):
    write = generate.PAGES[page]
    assert (ROOT / "docs" / page).read_text() == write()


def test_each_cause_is_explained():
    text = (ROOT / "docs/report.md").read_text()
    assert [cause for cause in xnnconfigs.Cause if f"`{cause}`" not in text] == []


def example(heading):
    page = (ROOT / "docs/plugins.md").read_text()
    return re.search(rf"(?s)## {heading}\n.*?```python\n(.*?)```", page)[1]


def plugin_of(heading):
    module = types.ModuleType("from_the_docs")
    exec(example(heading), vars(module))
    return module


test_the_fusion_in_the_docs = tests_for(plugin_of("A fusion"))


@pytest.mark.parametrize("heading", ["A fusion", "A quantization technique", "A task"])
def test_an_example_fits_in_40_lines(heading):
    assert len(example(heading).splitlines()) <= 40


def test_the_technique_in_the_docs_mends_outliers():
    model, (*calls, (x,)) = with_outliers(), samples()
    registry = xnnconfigs.Registry([plugin_of("A quantization technique")], autoload=False)
    options = {"registry": registry, "disable": ["outlier_channels", "rotation"]}
    buffer, report = lowered(model, x, quantize="int8", calibration=calls, **options)
    assert report.fired["mine.scaling"] and error_of(buffer, model, x) < 0.02


@pytest.mark.slow
def test_the_task_in_the_docs_with_its_class_or_a_usage_string(tmp_path):
    import transformers

    from tests.hub import models
    from xnnconfigs.hub import run, summary
    from xnnconfigs.hub.task import Sizes

    model = transformers.BertForMultipleChoice(transformers.BertConfig(**models.TEXT)).eval()
    tokenizer = models.tokenizer()
    tokenizer.pad_token = "<end>"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    registry = xnnconfigs.Registry([plugin_of("A task")], autoload=False)
    destination = run.Destination(tmp_path / "a.pte", tmp_path / "a.ptd")
    request = run.ExportRequest(
        tmp_path / "model", destination, None, Sizes(capacity=20), {"registry": registry}
    )
    result = run.export(request, lambda step: None)
    ids = tokenizer(["why?"] * 2, ["yes", "no"], padding=True, return_tensors="pt")
    wanted = model(ids.input_ids[None], ids.attention_mask[None]).logits
    torch.testing.assert_close(
        xnnconfigs.hub.load(tmp_path / "a.pte", registry=registry)("why?", "yes", "no"), wanted
    )
    assert "Which one is wet?" in summary.script(result)

    result.usage = """
import transformers
from executorch.runtime import Runtime
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
ids = tokenizer(["why?"] * 2, ["yes", "no"], padding=True, return_tensors="pt")
forward = Runtime.get().load_program(path{weights}).load_method("forward")
scores, = forward.execute([ids.input_ids[None], ids.attention_mask[None]])"""
    exec(summary.script(result), names := {})
    torch.testing.assert_close(names["scores"], wanted)


@pytest.mark.slow
def test_the_walk_through_a_plugin(tmp_path):
    folder, site = tmp_path / "xnnconfigs-tangent", tmp_path / "site"
    folder.mkdir()
    for name, code in re.findall(
        r"(?s)`(\S+)`:\n\n```\w+\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text()
    ):
        (folder / name).write_text(code)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "XNNCONFIGS_AUTOLOAD": "1"}
        return subprocess.check_output(
            [sys.executable, "-m", *arguments], cwd=folder, env=environment, text=True
        )

    python("pip", "install", "--no-deps", "--no-build-isolation", "--target", site, ".")
    assert "6 passed" in python("pytest")
    assert "tangent.tan" in python("xnnconfigs", "plugins")


def test_the_readme_shows_a_real_report():
    shown = re.search(r"(?s)```text\n(.*?)```", (ROOT / "README.md").read_text())[1]
    assert shown in (ROOT / "docs/stages.md").read_text()


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_and_source_path_leads_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert path.exists(), target
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ]
    for source in re.findall(r"`(\w+/[\w/]+\.py)`", text):
        assert (ROOT / source).exists() or (ROOT / "xnnconfigs" / source).exists(), source
