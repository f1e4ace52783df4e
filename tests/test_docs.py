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
def test_the_task_in_the_docs(tmp_path):
    import transformers

    from tests.hub import models
    from xnnconfigs.hub import exporter, summary

    model = transformers.BertForMultipleChoice(transformers.BertConfig(**models.TEXT)).eval()
    tokenizer = models.tokenizer()
    tokenizer.pad_token = "<end>"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    options = {"registry": xnnconfigs.Registry([plugin_of("A task")], autoload=False)}
    destination = exporter.Destination(tmp_path / "a.pte")
    request = exporter.ExportRequest(
        tmp_path / "model", destination, None, exporter.Sizes(capacity=20), options
    )
    names = {"question": "why?", "choices": ["yes", "no"]}
    exec(summary.script(exporter.export(request, lambda step: None)), names)
    wanted = model(names["ids"].input_ids[None], names["ids"].attention_mask[None]).logits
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
