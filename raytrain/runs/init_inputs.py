"""Which of the tasks that `init` found can share an input."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raytrain import registry
from raytrain.data.copies import content_ids
from raytrain.data.samples import Dataset

_ON_WHOLE_IMAGES = ("segmentation", "detection", "lanes", "classification", "attributes")
_SIZE_TOLERANCE = 0.1


@dataclass(frozen=True)
class FoundTask:
    keys: dict[str, Any]
    dataset: Dataset
    frame: list[int]
    """The usual height and width of its files; empty for patches."""
    remark: str
    when_shared: "Callable[[], FoundTask] | None" = None
    """Reads it anew, if it has images that are background alone, but unlabelled on a shared input."""


def inputs_of(tasks: Mapping[str, FoundTask]) -> list[list[str]]:
    """Every task is in one, perhaps alone. The first of each gives the default augmentation."""
    shareable = {name: task for name, task in tasks.items() if task.keys["type"] in (*_ON_WHOLE_IMAGES, "embedding")}
    columns = [(task.dataset.root, task.dataset.train["image"]) for task in shareable.values()]
    ids = content_ids(columns) if len(columns) > 1 else []
    images = {name: frozenset(task_ids.tolist()) for name, task_ids in zip(shareable, ids, strict=False)}

    def can_join(name: str, lead: str) -> bool:
        if name not in images or lead not in images or tasks[name].keys["type"] == "embedding":
            return False
        if tasks[name].dataset.root.head != tasks[lead].dataset.root.head:
            return False
        if tasks[lead].keys["type"] == "embedding":
            return images[name] <= images[lead]
        return bool(images[name] & images[lead]) or _are_alike(tasks[name].frame, tasks[lead].frame)

    by_lead: dict[str, list[str]] = {}
    for name in sorted(tasks, key=lambda name: _precedence(tasks[name]), reverse=True):
        by_lead.setdefault(next((lead for lead in by_lead if can_join(name, lead)), name), []).append(name)
    return sorted(by_lead.values(), key=lambda names: min(map(list(tasks).index, names)))


def _precedence(task: FoundTask) -> tuple[bool, int]:
    return task.keys["type"] == "embedding", registry.task_spec_class(task.keys["type"]).defaults.pixels or 0


def _are_alike(frame: list[int], other: list[int]) -> bool:
    sides = itertools.zip_longest(frame, other, fillvalue=0)
    return bool(frame) and all(math.isclose(*pair, rel_tol=_SIZE_TOLERANCE) for pair in sides)
