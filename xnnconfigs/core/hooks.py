"""The hooks that a plugin may implement."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from xnnconfigs.core.config import Config
    from xnnconfigs.hub.task import Task

hookspec = pluggy.HookspecMarker("xnnconfigs")
hookimpl = pluggy.HookimplMarker("xnnconfigs")


@hookspec
def xnnconfigs_configs() -> Iterable["Config"]:
    """Returns the plugin's configs. Its rewrites run in the order given."""
    raise NotImplementedError


@hookspec
def xnnconfigs_tasks() -> Iterable["Task"]:
    """Returns tasks for `export`. They are asked before the built-in ones, and may replace them."""
    raise NotImplementedError
