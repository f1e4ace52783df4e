"""Pluggable partitioner configs for ExecuTorch's XNNPACK backend.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from xnnconfigs.core.version import VERSION

if TYPE_CHECKING:
    from xnnconfigs.builder import Builder as Builder
    from xnnconfigs.builder import Value as Value
    from xnnconfigs.core.case import Case as Case
    from xnnconfigs.core.composite import composite as composite
    from xnnconfigs.core.config import Config as Config
    from xnnconfigs.core.config import graph_pass as graph_pass
    from xnnconfigs.core.config import lowering as lowering
    from xnnconfigs.core.config import policy as policy
    from xnnconfigs.core.config import rewrite as rewrite
    from xnnconfigs.core.config import technique as technique
    from xnnconfigs.core.config import upstream_pair as upstream_pair
    from xnnconfigs.core.errors import LoweringError as LoweringError
    from xnnconfigs.core.errors import PluginError as PluginError
    from xnnconfigs.core.errors import StrictError as StrictError
    from xnnconfigs.core.hooks import hookimpl as hookimpl
    from xnnconfigs.core.refusal import Cause as Cause
    from xnnconfigs.core.refusal import Refusal as Refusal
    from xnnconfigs.pipeline.api import lower as lower
    from xnnconfigs.pipeline.partitioner import (
        ExtendedXnnpackPartitioner as ExtendedXnnpackPartitioner,
    )
    from xnnconfigs.pipeline.prepare.editor import GraphEditor as GraphEditor
    from xnnconfigs.pipeline.recipe import recipe as recipe
    from xnnconfigs.quantization.basis import Transform as Transform
    from xnnconfigs.quantization.formats import Format as Format
    from xnnconfigs.quantization.technique import Activation as Activation
    from xnnconfigs.quantization.technique import Block as Block
    from xnnconfigs.quantization.technique import Technique as Technique
    from xnnconfigs.registry.plugins import Registry as Registry
    from xnnconfigs.report.model import Report as Report
    from xnnconfigs.tools.verify import verify as verify
    from xnnconfigs.torch_export import export_program as export_program

__version__ = VERSION

_HOMES = {
    "Activation": "quantization.technique",
    "Block": "quantization.technique",
    "Builder": "builder",
    "Case": "core.case",
    "Cause": "core.refusal",
    "Config": "core.config",
    "ExtendedXnnpackPartitioner": "pipeline.partitioner",
    "Format": "quantization.formats",
    "GraphEditor": "pipeline.prepare.editor",
    "LoweringError": "core.errors",
    "PluginError": "core.errors",
    "Refusal": "core.refusal",
    "Registry": "registry.plugins",
    "Report": "report.model",
    "StrictError": "core.errors",
    "Technique": "quantization.technique",
    "Transform": "quantization.basis",
    "Value": "builder",
    "composite": "core.composite",
    "export_program": "torch_export",
    "graph_pass": "core.config",
    "hookimpl": "core.hooks",
    "lower": "pipeline.api",
    "lowering": "core.config",
    "policy": "core.config",
    "recipe": "pipeline.recipe",
    "rewrite": "core.config",
    "technique": "core.config",
    "upstream_pair": "core.config",
    "verify": "tools.verify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("errors", "fx", "hub", "match", "testing"):
        return importlib.import_module(f"xnnconfigs.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'xnnconfigs' has no attribute {name!r}")
    from xnnconfigs.compat.versions import require_supported

    require_supported()
    return getattr(importlib.import_module(f"xnnconfigs.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
