"""The built-in plugin, which offers its configs and tasks through the same hooks as any other."""

from importlib.util import find_spec

from xnnconfigs import configs
from xnnconfigs.core.config import Config
from xnnconfigs.core.hooks import hookimpl


@hookimpl
def xnnconfigs_configs() -> list[Config]:
    return configs.xnnconfigs_configs()


@hookimpl
def xnnconfigs_tasks() -> list[object]:
    if not find_spec("transformers"):  # They need the `hub` extra.
        return []
    from xnnconfigs.hub.tasks import BUILT_IN

    return list(BUILT_IN)
