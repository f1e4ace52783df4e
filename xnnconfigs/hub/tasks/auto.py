"""A task for the models that one of transformers' Auto classes loads."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from transformers.models.auto import modeling_auto

from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.running.model import LoadedModel
from xnnconfigs.hub.task import Accepted, Blueprint, Subject


def classes_in(table: str) -> dict[str, list[str]]:
    """The names in one of transformers' tables of model classes, by model type."""
    entries = getattr(modeling_auto, table).items()
    return {kind: [entry] if isinstance(entry, str) else list(entry) for kind, entry in entries}


@dataclass(frozen=True)
class AutoTask:
    name: str
    head: str  # As in AutoModelFor<head>.
    table: str  # As in MODEL_FOR_<table>_MAPPING_NAMES.
    planner: Callable[[Subject], Blueprint]
    loaded_as: type[LoadedModel]
    accepted: Callable[[Subject], Accepted] = modalities.accepted

    @property
    def classes(self) -> dict[str, list[str]]:
        return classes_in(f"MODEL_FOR_{self.table}_MAPPING_NAMES")

    def fits(self, classes: Collection[str]) -> bool:
        names = (name for entry in self.classes.values() for name in entry)
        return f"AutoModelFor{self.head}" in classes or any(name in classes for name in names)

    def loader(self, config: Any) -> str:
        return f"AutoModelFor{self.head}"

    def planned(self, subject: Subject) -> Blueprint:
        return self.planner(subject)
