"""Everything that a worker needs, prepared and checked once before any worker starts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raytrain.data.split import Split
from raytrain.recipe.schema import Recipe
from raytrain.splits.leaks import Leaks
from raytrain.tasks.base import Task


@dataclass(frozen=True)
class TaskData:
    task: Task
    train: Split
    val: Split
    train_eval: Split | None
    """The training samples that are scored too."""
    record: dict[str, Any]
    """Of the samples and their split. Positions in the plan mean the same samples only while it is the same."""
    leaks: Leaks

    def stored(self) -> dict[str, Any]:
        """What a checkpoint holds of the task, as JSON."""
        return self.task.memory() | self.record

    @property
    def epoch_length(self) -> int:
        return self.task.epoch_length(self.train.table)

    def splits(self) -> dict[str, Split]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Split)}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    """With every default filled in."""
    steps: int
    data: dict[str, TaskData]
    first_weights: dict[str, Tensor]
    """Used only when there is no checkpoint to resume from."""
    reusing_features: Collection[str] = ()
    """The tasks that train on a frozen encoder's stored features."""

    @property
    def tasks(self) -> dict[str, Task]:
        return {name: each.task for name, each in self.data.items()}
