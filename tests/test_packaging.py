import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import export, runner

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation"]


def wheel(folder):
    subprocess.check_call([*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT])
    return next(folder.glob("*.whl"))


def git_url(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow
def test_it_installs_and_lowers_outside_the_checkout(source, tmp_path):
    site, x = tmp_path / "site", torch.randn(4)
    subprocess.check_call([*PIP, "install", *ALONE, "--target", site, source(tmp_path / "source")])
    assert (site / "xnnconfigs/py.typed").exists()

    torch.export.save(export(torch.sin, x), tmp_path / "model.pt2")
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = subprocess.check_output(
        [sys.executable, "-c", "import xnnconfigs as x; print(x.__file__)"], text=True, **place
    )
    assert where.startswith(str(site))
    subprocess.check_call([site / "bin/xnnconfigs", "lower", "model.pt2"], **place)
    torch.testing.assert_close(runner((tmp_path / "model.pte").read_bytes())(x)[0], x.sin())
