"""Pluggable partitioner configs for ExecuTorch's XNNPACK backend.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xnnconfigs.builder import Builder as Builder
    from xnnconfigs.builder import Value as Value
    from xnnconfigs.config import Config as Config
    from xnnconfigs.config import lowering as lowering
    from xnnconfigs.config import policy as policy
    from xnnconfigs.config import rewrite as rewrite
    from xnnconfigs.config import upstream_pair as upstream_pair
    from xnnconfigs.errors import LoweringError as LoweringError
    from xnnconfigs.errors import PluginError as PluginError
    from xnnconfigs.errors import StrictError as StrictError
    from xnnconfigs.hooks import hookimpl as hookimpl
    from xnnconfigs.partitioner import ExtendedXnnpackPartitioner as ExtendedXnnpackPartitioner
    from xnnconfigs.pipeline import lower as lower
    from xnnconfigs.pipeline import recipe as recipe
    from xnnconfigs.prepare.editor import GraphEditor as GraphEditor
    from xnnconfigs.refusal import Cause as Cause
    from xnnconfigs.refusal import Refusal as Refusal
    from xnnconfigs.registry import Registry as Registry
    from xnnconfigs.report.model import Report as Report
    from xnnconfigs.tools.verify import verify as verify

__version__ = "0.1.0"

_HOMES = {
    "Builder": "builder",
    "Cause": "refusal",
    "Config": "config",
    "ExtendedXnnpackPartitioner": "partitioner",
    "GraphEditor": "prepare.editor",
    "LoweringError": "errors",
    "PluginError": "errors",
    "Refusal": "refusal",
    "Registry": "registry",
    "Report": "report.model",
    "StrictError": "errors",
    "Value": "builder",
    "hookimpl": "hooks",
    "lower": "pipeline",
    "lowering": "config",
    "policy": "config",
    "recipe": "pipeline",
    "rewrite": "config",
    "upstream_pair": "config",
    "verify": "tools.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("fx", "testing"):
        return importlib.import_module(f"xnnconfigs.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnconfigs' has no attribute {name!r}")
    from xnnconfigs.versions import require_supported

    require_supported()
    return getattr(importlib.import_module(f"xnnconfigs.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
