"""What an export is asked for, and what it gives."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager

from xnnconfigs.checking.verdict import Verdict
from xnnconfigs.hub.task import (
    Shortcuts,
    Sizes,
)
from xnnconfigs.pipeline.write import Destination
from xnnconfigs.report.model import Report
from xnnconfigs.runtime.manifest import Manifest


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `export`."""

    model: str | os.PathLike[str] | torch.nn.Module
    destination: Destination | None
    task: str | None
    sizes: Sizes
    options: dict[str, Any]
    trust_remote_code: bool = False
    revision: str | None = None
    cpu: str | None = None
    one_file: bool = False
    profile: bool = False
    shortcuts: Shortcuts = field(default_factory=Shortcuts)


@dataclass
class Exported:
    manager: ExecutorchProgramManager
    report: Report
    verdict: Verdict
    manifest: Manifest
    usage: str
    honours: Collection[str]
    answer: str = ""
    files: list[Path] = field(default_factory=list)
    weights: Path | None = None
    folder: Path | None = None  # The tokenizer's.
