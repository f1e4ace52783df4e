"""From a model's name to a .pte. It needs the `hub` extra. docs/hub.md describes the files."""

import importlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from executorch.exir import ExecutorchProgramManager

from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.progress import Progress
from xnnconfigs.core.split import Split
from xnnconfigs.hub.task import Blueprint, Shortcuts, Sizes, Subject, Task, trial

if TYPE_CHECKING:
    from xnnconfigs.hub.data.calibration_data import CalibrationData
    from xnnconfigs.hub.running.model import LoadedModel
    from xnnconfigs.registry.plugins import Registry

__all__ = [
    "Blueprint",
    "CalibrationData",
    "LoadedModel",
    "Split",
    "Subject",
    "Task",
    "Trial",
    "export",
    "load",
    "trial",
]
_NEEDING_THE_EXTRA = {"CalibrationData": "data.calibration_data", "LoadedModel": "running.model"}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_THE_EXTRA:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEEDING_THE_EXTRA[name]}"), name)


def export(
    model: str | os.PathLike[str] | torch.nn.Module,
    output: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    capacity: int | None = None,
    chunk: int | None = None,
    batch: int | None = None,
    seconds: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    logits: int | None = None,
    draft: str | os.PathLike[str] | torch.nn.Module | None = None,
    prefix_cache: bool = True,
    short_audio: bool = False,
    one_file: bool = False,
    weights: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    cpu: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = lambda step: None,
    **options: Any,
) -> ExecutorchProgramManager:
    """Exports and lowers a transformers model, by name, folder or loaded, and checks the result.

    It returns what `lower` returns. With `output`, it writes the file, and the tokenizer beside
    it. `capacity` is the most positions, `chunk` the most tokens in one call of a decoder, and
    `batch` the most samples or images. `seconds` is the longest sound, and `image_size` an image's
    height and width. A decoder returns the logits of a call's last `logits` tokens. `one_file`
    leaves out the ASR runner's file. `weights` names a .ptd, and `cpu` an emulated Arm to check
    on. `calibration` also takes a file or folder, or a list of paths, texts, PIL images or arrays
    of sound. Other `options`, such as `quantize`, go to the partitioner.
    """
    require_extra()
    from xnnconfigs.hub.request import ExportRequest
    from xnnconfigs.hub.run import export
    from xnnconfigs.pipeline.write import Destination

    if weights is not None and output is None:
        raise TypeError("weights names a file beside the output, so it needs output.")
    paths = [Path(path) for path in (output, weights) if path is not None]
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    sizes = Sizes(capacity, chunk, batch, seconds, size, logits)
    destination = Destination(*paths) if paths else None
    request = ExportRequest(
        model, destination, task, sizes, options, trust_remote_code, revision, cpu, one_file
    )
    shortcuts = Shortcuts(cast(Any, draft), prefix_cache, short_audio)
    return export(replace(request, shortcuts=shortcuts), progress).manager


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    registry: "Registry | None" = None,
) -> "LoadedModel":
    """Loads a file that `export` wrote, on the real runtime.

    Call the result with a text, an `image` or an `audio`. It returns what transformers gives for
    the checkpoint. `weights` names the .ptd, if that is not beside the file.
    """
    require_extra()
    from xnnconfigs.hub.running.model import LoadedModel, OpenFile
    from xnnconfigs.hub.tasks import Tasks
    from xnnconfigs.registry.plugins import Registry

    file = OpenFile.at(Path(path), None if weights is None else Path(weights), trust_remote_code)
    task = Tasks.of(registry or Registry()).by_name.get(file.manifest.task)
    return getattr(task, "loaded_as", LoadedModel)(file)


def require_extra() -> None:
    try:
        importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError('this needs transformers: pip install "xnnconfigs[hub]"') from error
