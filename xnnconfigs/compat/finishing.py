"""Lets a recipe have the last word. ExecuTorch's stages have no hook after `to_executorch`."""

from collections.abc import Callable
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager

Finish = Callable[[ExecutorchBackendConfig | None], ExecutorchProgramManager]


def finish_with(edge: EdgeProgramManager, finish: Finish) -> None:
    """For the manager that our own recipe made. Its next `to_executorch` calls `finish`."""

    class Finishing(EdgeProgramManager):
        def to_executorch(
            self, config: ExecutorchBackendConfig | None = None
        ) -> ExecutorchProgramManager:
            self.__class__ = EdgeProgramManager
            return finish(config)

    edge.__class__ = Finishing


def constant_methods_of(edge: EdgeProgramManager) -> dict[str, Any] | None:
    return edge._config_methods


def has_etrecord(edge: EdgeProgramManager) -> bool:
    return edge._etrecord is not None
