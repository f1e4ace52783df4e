import os
import re
import subprocess
import sys
from pathlib import Path

import xnnconfigs
from xnnconfigs.tools.catalog import markdown

ROOT = Path(__file__).parents[1]


def test_the_table_of_configs_is_current():
    assert (ROOT / "docs/configs.md").read_text() == markdown()


def test_the_reference_names_all_that_is_public():
    pages = {
        "builder.md": dir(xnnconfigs.Builder),
        "plugins.md": [*dir(xnnconfigs.GraphEditor), *xnnconfigs.fx.__all__],
        "report.md": list(xnnconfigs.Cause),
    }
    for page, names in pages.items():
        text = (ROOT / "docs" / page).read_text()
        assert [n for n in names if not n.startswith("_") and f"`{n}" not in text] == []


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
