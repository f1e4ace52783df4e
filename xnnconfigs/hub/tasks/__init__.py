"""The tasks, and which of them a model is for."""

from dataclasses import dataclass

from transformers.models.auto import modeling_auto

from xnnconfigs.core.errors import InputError, PluginError, unknown
from xnnconfigs.hub.task import Task
from xnnconfigs.hub.tasks import (
    feature_extraction,
    image_heads,
    image_text_to_text,
    image_to_image,
    image_to_text,
    keypoint_detection,
    mask_generation,
    sound_heads,
    speech_to_text,
    text_generation,
    text_heads,
    text_image_matching,
    text_to_speech,
    text_to_text,
)
from xnnconfigs.hub.tasks.auto import classes_in
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.registry.plugins import Registry

# A class may be in several of transformers' tables, and the first task that fits it counts.
BUILT_IN: tuple[Task, ...] = (
    speech_to_text.TASK,
    text_to_text.TASK,
    image_to_text.TASK,
    image_text_to_text.TASK,
    text_generation.TASK,
    *text_heads.TASKS,
    *image_heads.TASKS,
    image_to_image.TASK,
    keypoint_detection.TASK,
    mask_generation.TASK,
    *sound_heads.TASKS,
    text_image_matching.TASK,
    text_to_speech.TASK,
    feature_extraction.TASK,
)
_PROTOCOL = ("name", "fits", "loader", "planned")


@dataclass(frozen=True)
class Tasks:
    by_name: dict[str, Task]

    @classmethod
    def of(cls, registry: Registry) -> "Tasks":
        """The plugins' come first."""
        found: dict[str, Task] = {}
        owners: dict[str, str] = {}
        by_plugin = registry.tasks()
        built_in = [_as_task(each, BUILTIN) for each in by_plugin.pop(BUILTIN)]
        for plugin, offered in by_plugin.items():
            for task in (_as_task(each, plugin) for each in offered):
                if (other := owners.setdefault(task.name, plugin)) != plugin:
                    raise PluginError(
                        f"Plugins {other!r} and {plugin!r} both add the task {task.name!r}. "
                        "Switch one off."
                    )
                found[task.name] = task
        return cls(found | {task.name: task for task in built_in if task.name not in found})

    def named(self, name: str) -> Task:
        if name not in self.by_name:
            raise InputError(f"{unknown('task', name, self.by_name)} The tasks are {self._names}.")
        return self.by_name[name]

    def fitting(self, classes: list[str]) -> Task:
        """For the names of a model's class and its bases, or of the Auto classes that load it."""
        if found := self._first_for(classes):
            return found
        raise InputError(
            f"a {classes[0]} is for none of the tasks that can be exported: {self._names}"
        )

    def for_model_type(self, model_type: str, has_labels: bool) -> Task:
        """For a checkpoint that names no class, as timm's do. Its type may have only one head."""
        tables = (name for name in dir(modeling_auto) if name.startswith("MODEL_FOR_"))
        entries = (classes_in(name).get(model_type) for name in tables if name.endswith("_NAMES"))
        bare = self.fitting(["AutoModel"])
        found = (self._first_for(classes) for classes in entries if classes)
        heads = {task.name: task for task in found if task and task is not bare}
        if len(heads) != 1:
            raise InputError(
                f"name the model's task, from those that can be exported: {self._names}"
            )
        return heads.popitem()[1] if has_labels else bare

    def _first_for(self, classes: list[str]) -> Task | None:
        return next((task for task in self.by_name.values() if task.fits(classes)), None)

    @property
    def _names(self) -> str:
        return ", ".join(self.by_name)


def _as_task(offered: object, plugin: str) -> Task:
    if lacking := [name for name in _PROTOCOL if not hasattr(offered, name)]:
        raise PluginError(f"Plugin {plugin!r} offers a task that has no {', '.join(lacking)}.")
    return offered  # type: ignore[return-value]
