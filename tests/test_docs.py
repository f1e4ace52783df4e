import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import xnnconfigs
from docs import generate
from xnnconfigs.testing import tests_for

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_generated_page_is_current(page):
    write = generate.PAGES[page]
    assert (ROOT / "docs" / page).read_text() == write()


def test_each_cause_is_explained():
    text = (ROOT / "docs/report.md").read_text()
    assert [cause for cause in xnnconfigs.Cause if f"`{cause}`" not in text] == []


FUSION = re.search(
    r"(?s)## A fusion.*?```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text()
)[1]
fusion_plugin = types.ModuleType("fusion_plugin")
exec(FUSION, vars(fusion_plugin))
test_the_fusion_in_the_docs = tests_for(fusion_plugin)


def test_the_fusion_fits_in_40_lines():
    assert len(FUSION.splitlines()) <= 40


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
